import difflib
import re

import pytest
from mrjob.options import _RUNNER_OPTS

from mrkmeans.cli import run_command
from mrkmeans.cli.arguments import parse_arguments
from mrkmeans.drivers.runners.option_validation import FLAG_SUGGESTIONS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--label parquet", "--labels"),
        ("--label=parquet -r local", "--labels"),
        ("--cluster-id j-1", "--cluster-id has no effect: it needs -r emr"),
        ("--python-bin python3", "-r local or hadoop or emr"),
        ("--setup true", "-r local or"),
        ("-r local --libjars a.jar", "-r hadoop or emr"),
        ("--project-id p", "--project-id"),
        ("--cleanup NONE", "--cleanup"),
        ("--local-tmp-dir here", "--local-tmp-dir"),
        ("--bootstrap-mrjob", "--bootstrap-mrjob"),
        ("-r local --spark-args=-x", "--spark-args"),
        ("-D nothing", "-D"),
    ],
)
def test_rejects_mrjob_flag_without_effect(run_cli, write_table, options, expected):
    result = run_cli("fit", write_table([1, 2, 3]), "-k", 2, *options.split(), status=2)
    assert expected in result.stderr and not result.directory.exists()


@pytest.mark.parametrize("options", ["--pool-clusters", "--hadoop-bin h", "--cluster-id j-1 --instance-type big"])
def test_rejects_mrjob_flag_without_effect_on_emr(options, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["fit", "rows.csv", "-o", "out", "-r", "emr", *options.split()])
    assert "has no effect" in capsys.readouterr().err


def test_tree_command_rejects_mrjob_flags(run_cli):
    assert "-D/--jobconf has no effect" in run_cli("tree", "model.json", "-D", "a=b", status=2).stderr


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("-D a=b", "jobconf"),
        ("--no-bootstrap-mrjob", "bootstrap_mrjob"),
        ("-r local --python-bin python3", "python_bin"),
        ("-r hadoop --num-cores 2", "num_cores"),
        ("-r hadoop --hadoop-tmp-dir /t", "hadoop_tmp_dir"),
        ("-r emr --cluster-id j-1 --region r --cloud-tmp-dir s3://b/t", "cluster_id"),
        ("-r emr --num-core-instances 8", "num_core_instances"),
    ],
)
def test_forwards_applicable_mrjob_flag(options, name):
    assert name in parse_arguments(["fit", "rows.csv", "-o", "out", *options.split()]).runner_options


def test_mrjob_conf_accepts_any_option(write_table, tmp_path):
    conf_path = write_table('{"runners": {"inline": {"label": "custom", "cleanup": "ALL"}}}', name="mrjob.conf")
    arguments = ["fit", write_table([1, 2, 3]), "-k", 2, "-o", tmp_path / "out", "-c", conf_path]
    assert run_command(list(map(str, arguments))) == 0


def test_flag_suggestions_cover_all_similar_mrjob_flags(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["fit", "--help-all"])
    mrkmeans_flags = re.findall(r"^  (?:-\w.*, )?(--[\w-]+)", capsys.readouterr().out, re.M)
    similar_flags = {
        name: match
        for name, option in _RUNNER_OPTS.items()
        for flags, _ in option.get("switches", ())
        for flag in flags
        for match in difflib.get_close_matches(flag, mrkmeans_flags, 1, 0.85)
    }
    assert similar_flags == FLAG_SUGGESTIONS
