import re
import shlex

import numpy as np
import pandas as pd
import pytest

from mrkmeans.cli import run_command
from mrkmeans.cli.arguments import parse_arguments

COMMANDS = ["fit", "predict", "sweep", "pack", "prepare", "tree", "clean"]


@pytest.fixture
def get_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def get_help(command, flag="--help"):
        with pytest.raises(SystemExit):
            parse_arguments([*command.split(), flag])
        return capsys.readouterr().out

    return get_help


def find_examples(text):
    return re.findall(r"^  mrkmeans (.*)", text, re.M)


@pytest.mark.parametrize("flag", ["--help", "--help-all"])
@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_examples_and_fits_80_columns(get_help, command, flag):
    text = get_help(command, flag)
    assert max(map(len, text.splitlines())) < 80
    assert find_examples(text) and all(
        parse_arguments(shlex.split(line)).command.startswith(command) for line in find_examples(text)
    )
    general_flags = set(re.findall(r"^  (-[\w-]+)", text.partition("\ngeneral:")[2], re.M))
    assert "-h" in general_flags and general_flags <= {"-h", "--help-all", "-q", "-v", "--json", "--version"}


def test_basic_options_are_listed_first(get_help):
    first_flags = re.findall(r"^  (-[\w-]+)", get_help("fit"), re.M)[:6]
    assert set(first_flags) == {"-o", "-k", "--scale", "--columns", "--keep", "--preprocess"}


@pytest.mark.parametrize(("command", "advanced_flag"), [("fit", "--tol"), ("predict", "--quote"), ("pack", "--splits")])
def test_only_help_all_shows_advanced_options(get_help, command, advanced_flag):
    short_help, full_help = get_help(command), get_help(command, "--help-all")
    assert "--help-all" in short_help and "--missing" in short_help
    assert advanced_flag not in short_help and advanced_flag in full_help
    assert set(short_help.splitlines()) < set(full_help.splitlines())


def test_help_examples_run(get_help, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    customers = pd.DataFrame({"name": "someone", "age": rng.integers(20, 80, 60), "income": rng.normal(4e4, 5e3, 60)})
    for name in "customers.csv", "next_month.csv":
        customers.to_csv(name, index=False)
    bodies = ["late parcel", "wrong invoice", "broken screen", "lost password"] * 3
    pd.DataFrame({"id": range(12), "body": bodies}).to_csv("tickets.csv", index=False)
    lines = [line for command in COMMANDS for line in find_examples(get_help(command)) if "hadoop" not in line]
    assert {line: run_command(shlex.split(line)) for line in lines} == dict.fromkeys(lines, 0)
