"""`mrkmeans clean` on S3."""

import re
import time

from mrkmeans.drivers.session import RunContext


def list_states(run_cli, *arguments):
    return re.findall(r'"state": "(\w+)"', run_cli(*arguments, "--json").stdout)


def test_removes_only_abandoned_mrkmeans_work_directories(aws, run_cli, monkeypatch):
    prefix = "s3://data/tmp/mrkmeans-00000000000"
    work_uris = [
        f"{prefix}1/0a1b2c3d-0-PackJob/blocks-0",
        f"{prefix}1/0a1b2c3d-rows_$folder$",
        f"{prefix}2/",
        f"{prefix}3_$folder$",
    ]
    unrelated_uris = [f"{prefix}4/notes.txt", f"{prefix}5", f"{prefix}1-copy/0a1b2c3d/a", "s3://data/tmp/other/a"]
    for uri in *work_uris, *unrelated_uris:
        aws.s3.write(uri, b"")
    command = "clean", "-r", "emr", "--cloud-tmp-dir", "s3://data/tmp", "--older-than", 0
    assert run_cli(*command, "--remove").stdout.count("recent") == 3  # the heartbeat timeout has not expired
    monkeypatch.setattr(time, "time", lambda get_time=time.time: get_time() + 1000)
    assert list_states(run_cli, *command) == ["abandoned"] * 3
    assert len(aws.work_files) == 8
    run_cli(*command, "--remove")
    assert sorted(aws.work_files) == sorted(unrelated_uris)


def test_resumed_run_writes_heartbeat_and_clean_removes_all_work_files(aws, run_cli, inline_fit, monkeypatch, tmp_path):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(RunContext, "publish_results", raise_interrupt)
    for _ in range(2):
        run_cli("predict", inline_fit.output, inline_fit.table, "-o", "s3://data/out", "-r", "emr", status=130)
    assert any("/alive-" in uri for uri in aws.work_files)
    monkeypatch.setattr(time, "time", lambda get_time=time.time: get_time() + 25 * 3600)
    assert list_states(run_cli, "clean", "-r", "emr", "--remove") == ["removed"] * 2
    assert not [uri for uri in aws.work_files if "/mrkmeans-" in uri]
    assert not list((tmp_path / "cache/mrkmeans").glob("*/"))
