"""The --json output, and the run metadata in model.json."""

import json
import shlex

import pytest

from mrkmeans.drivers.session import RunContext
from mrkmeans.report.provenance import build_input_json_fields, redact_uri
from mrkmeans.storage.files import InputFile

TABLE_TEXT = "x,y\n0,0\n2,0\n10,0\n10,4\n10,2\n,1\n"


def parse_stdout(result):
    assert result.stdout.count("\n") == 1
    return json.loads(result.stdout, parse_constant=pytest.fail)


def read_run_metadata(result):
    return json.loads((result.directory / "model.json").read_text())["run"]


def test_fit_and_predict_print_same_statistics(run_cli, write_table):
    path = write_table(TABLE_TEXT)
    fit_run = run_cli("fit", path, "-k", 2, "--missing", "skip", "--json")
    expected = {"rows": 6, "skipped": 1, "outliers": 0, "k": 2, "sizes": [3, 2], "sse": 10, "columns": ["x", "y"]}
    for command, result in ("fit", fit_run), ("predict", run_cli("predict", fit_run.directory, path, "--json")):
        assert parse_stdout(result).items() >= {**expected, "command": command, "output": str(result.directory)}.items()
        assert parse_stdout(result)["run"]["inputs"]["files"] == [{"path": str(path), "bytes": len(TABLE_TEXT)}]
    assert parse_stdout(fit_run)["converged"] is True
    assert (
        read_run_metadata(fit_run)["options"].items()
        >= {"n_clusters": 2, "missing": "skip", "runner": "inline"}.items()
    )


def test_undefined_score_is_null(run_cli, write_table):
    fields = parse_stdout(run_cli("sweep", write_table([0, 2, 10, 14]), "-k", "1..2", "--max-time", 1000, "--json"))
    assert [(scores["k"], scores["sse"]) for scores in fields["scores"]] == [(1, 131), (2, 10)]
    assert fields["scores"][0]["silhouette"] is None


def test_dry_run_prints_json_and_failure_prints_nothing(run_cli, write_table):
    assert "pack" in parse_stdout(run_cli("fit", write_table([1, 2]), "-k", 2, "--json", "--dry-run"))["dry_run"]
    assert "2 rows" in run_cli("fit", write_table([1, 2]), "-k", 3, "--json", status=2).stderr


def test_interrupted_run_prints_hint_and_retains_job_history(run_cli, write_table, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    command = "fit", write_table([1, 2, 10]), "-k", 2
    uninterrupted_run = read_run_metadata(run_cli(*command))
    with monkeypatch.context() as patch:
        patch.setattr(RunContext, "publish_results", raise_interrupt)
        interrupted_run = run_cli(*command, status=130)
    assert "--max-time 0" in interrupted_run.stderr
    resumed_run = read_run_metadata(run_cli(*command, output=interrupted_run.directory))
    assert [job["job"] for job in resumed_run["jobs"]] == [job["job"] for job in uninterrupted_run["jobs"]] != []
    assert resumed_run["stages"].keys() == uninterrupted_run["stages"].keys() >= {"pack", "seed"}


def test_run_stopped_by_max_rounds_prints_init_hint(run_cli, write_table, tmp_path):
    command = "fit", write_table(range(100)), "--init", write_table([0, 1]), "--plain"
    limited_run = run_cli(*command, "--max-rounds", 1, output=tmp_path / "last night")
    assert f"--init {shlex.quote(str(limited_run.directory))}" in limited_run.stdout
    assert "--init" not in run_cli(*command).stdout


def test_input_list_is_truncated_but_fully_counted():
    files = [InputFile(f"s3a://key:secret@bucket/{index}", 3, "") for index in range(5000)]
    fields = build_input_json_fields([file.path for file in files], files)
    assert (fields["count"], fields["bytes"], len(fields["files"]), len(fields["given"])) == (5000, 15_000, 100, 100)
    assert "secret" not in json.dumps(fields)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("s3a://KEY:se/cr+et@bucket/a", "s3a://bucket/a"),
        ("s3a://KEY:12/cr+et@bucket/a", "s3a://bucket/a"),
        ("https://host:8443/a?user=me@example.org&sig=secret", "https://"),
        ("s3a://KEY:se?cr=et@bucket/a", "s3a://"),
        ("ftp://me@host/a", "ftp://host/a"),
        ("wasbs://host/a?sig=secret&se=1", "wasbs://host/a"),
        ("hdfs://host:8020/me@work/part-?.csv", None),
        ("/data/me:you@work?a=b", None),
    ],
)
def test_credentials_are_redacted_from_uri(path, expected):
    assert redact_uri(path) == (expected or path)
