import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mrkmeans import terminal
from mrkmeans.cli import run_command

ROOT = Path(__file__).parents[1]
TABLE_TEXT = "長さ,y\n1.5,2\n3.5,4\n9.5,9\n"
CONTROL_SEQUENCES = "\x1b]0;title\x07\x9b2J\r\u202e"
requires_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def run_in_shell(arguments, redirection="", program=("-m", "mrkmeans"), **environment):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *program, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "", **environment}
    return subprocess.run(command, capture_output=True, env=environment)


@pytest.fixture
def fit_arguments(write_table, tmp_path):
    return ["fit", write_table(TABLE_TEXT), "-k", 2, "-o", tmp_path / "out", "--no-conf"]


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-", pytest.param("2>/dev/full", marks=requires_dev_full)])
def test_closed_stream_or_full_stderr_does_not_fail_run(fit_arguments, tmp_path, redirection):
    result = run_in_shell(fit_arguments, redirection)
    assert result.returncode == 0 and b"Traceback" not in result.stderr
    assert len((tmp_path / "out/labels.csv").read_text().splitlines()) == 4


@requires_dev_full
def test_full_stdout_exits_2_with_one_message(fit_arguments, tmp_path):
    textbook_program = [
        ROOT / "drivers/textbook.py",
        ROOT / "data/six_points.csv",
        ROOT / "data/six_start.csv",
        "--no-conf",
    ]
    for result in (
        run_in_shell([*fit_arguments, "-q"], ">/dev/full"),
        run_in_shell(["--help"], ">/dev/full"),
        run_in_shell([], ">/dev/full", textbook_program),
    ):
        assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
        assert b"standard output" in result.stderr
    assert (tmp_path / "out/labels.csv").exists()


@pytest.mark.parametrize("redirection", ["2>&-", pytest.param("2>/dev/full", marks=requires_dev_full)])
def test_bad_input_exits_2_when_stderr_is_unwritable(tmp_path, redirection):
    result = run_in_shell(["tree", tmp_path / "absent"], redirection)
    assert (result.returncode, result.stdout) == (2, b"")


def test_unencodable_characters_are_escaped(fit_arguments):
    result = run_in_shell(fit_arguments, PYTHONIOENCODING="cp1252")
    assert result.returncode == 0 and rb"\u9577\u3055, y" in result.stdout


@pytest.mark.parametrize("location", ["input", "output", "flag"])
def test_control_characters_are_escaped(run_cli, write_table, tmp_path, location):
    source = tmp_path / CONTROL_SEQUENCES if location == "input" else write_table(TABLE_TEXT)
    extra_arguments = [f"--{CONTROL_SEQUENCES}"] if location == "flag" else []
    result = run_cli(
        "fit",
        source,
        "-k",
        2,
        *extra_arguments,
        output=tmp_path / f"out{CONTROL_SEQUENCES * (location == 'output')}",
        status=None,
    )
    assert r"\x1b]0;title\x07\x9b2J\r\u202e" in result.stdout + result.stderr
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_control_characters_in_log_message_are_escaped(write_table, tmp_path, capsys):
    model_text = (ROOT / "tests/formats/format_1/scaled.json").read_text().replace("29.9975", "28")
    arguments = [
        write_table(model_text, name="\x1bc.json"),
        write_table("x,y\n1,2\n"),
        "-o",
        tmp_path / "out",
        "--no-conf",
    ]
    assert run_command(["predict", *map(str, arguments)]) == 0
    assert r"\x1bc.json" in capsys.readouterr().err


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING], ids=["info", "quiet"])
def test_progress_bar_is_redrawn_below_log_messages_and_removed(monkeypatch, caplog, level):
    controller_fd, terminal_fd = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal_fd, "w") as stream, monkeypatch.context() as patch, caplog.at_level(level, "mrkmeans"):
        patch.setattr(sys, "stderr", stream)
        patch.setattr(logging.getLogger("mrkmeans"), "handlers", [terminal.ProgressHandler()])
        meter = terminal.ProgressMeter("Job\x07")
        meter.show_progress(0.42)
        logging.getLogger("mrkmeans").warning("Note")
        meter.close()
        stream.write("end")
    terminal_output = b""
    while not terminal_output.endswith(b"end"):
        terminal_output += os.read(controller_fd, 1000)
    os.close(controller_fd)
    bar = r" 42% [####......] Job\x07"
    expected = ["", bar, "Note\r\n", bar, "end"] if level == logging.INFO else ["Note\r\nend"]
    assert re.sub(r"\[ *[\d.]+ s\] ", "", terminal_output.decode()).split("\r\x1b[K") == expected
