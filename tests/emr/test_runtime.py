"""Selecting and uploading the runtime on EMR. The archive is a stub; tests/cluster uses a real one."""

import sys

import pytest

from mrkmeans.drivers.runners import create_platform, runtime
from mrkmeans.options.run import RunOptions
from tests.emr.streaming import write_stub_runtime


@pytest.fixture
def run_predict(run_cli, inline_fit, tmp_path):
    def run_predict(*options, status=0):
        arguments = ["-o", tmp_path / "out", "-r", "emr", "--cloud-tmp-dir", "s3://data/tmp", *options]
        return run_cli("predict", inline_fit.output, inline_fit.table, *arguments, status=status)

    return run_predict


def test_uploads_runtime_once_and_again_if_it_was_replaced(aws, run_predict):
    version_counts = []
    aws.s3.client.put_bucket_versioning(Bucket="data", VersioningConfiguration={"Status": "Enabled"})
    for is_replaced in False, True, False:
        run_predict()
        (uri,) = aws.s3.list_uris("s3://data/tmp/runtimes/")
        assert aws.s3.read(uri) == runtime.get_cache_path("linux-64").read_bytes()
        version_counts.append(
            len(aws.s3.client.list_object_versions(Bucket="data", Prefix="tmp/runtimes/")["Versions"])
        )
        if is_replaced:
            aws.s3.write(uri, aws.s3.read(uri)[::-1])
    assert version_counts == [1, 1, 3]
    assert {job.conf["mapreduce.job.cache.archives"] for job in aws.jobs} == {f"{uri}#runtime"}


def test_runtime_uri_is_used_without_upload(aws, run_predict):
    aws.s3.write(uri := "s3://data/custom runtime.tar.gz", runtime.get_cache_path("linux-64").read_bytes())
    run_predict("--runtime", uri)
    assert not aws.s3.list_uris("s3://data/tmp/runtimes/")


def test_python_bin_ships_no_runtime(aws, run_predict):
    run_predict("--python-bin", sys.executable)
    assert not any("mapreduce.job.cache.archives" in job.conf for job in aws.jobs)


def test_wrong_architecture_gives_one_message_without_retry(aws, run_predict, tmp_path):
    (other_platform,) = set(runtime.ARCHITECTURES) - {runtime.get_default_platform()}
    archive = write_stub_runtime(tmp_path / "other", tmp_path / "other.tar.gz", other_platform)
    result = run_predict("--runtime", archive, "-q", status=1)
    assert f"--platform {runtime.get_default_platform()}" in result.stderr.splitlines()[0]
    assert len(aws.jobs) == 1


@pytest.mark.parametrize("location", ["absent.tar.gz", "data/iris.csv", "s3://data/absent.tgz", "s3://data/a.zip"])
def test_invalid_runtime_is_rejected_before_a_cluster_starts(aws, run_predict, location):
    assert f"--runtime {location}" in run_predict("--runtime", location, status=2).stderr
    assert not aws.clusters and not aws.work_files


@pytest.mark.parametrize(
    ("instance_type", "expected"),
    [("m5.xlarge", "64"), ("g5.xlarge", "64"), ("m7g.large", "aarch64"), ("im4gn.large", "aarch64")],
)
def test_platform_follows_the_instance_type(aws, instance_type, expected):
    fleet = {"InstanceFleetType": "CORE", "InstanceTypeConfigs": [{"InstanceType": instance_type}]}
    for options in (
        {"instance_type": instance_type},
        {"core_instance_type": instance_type},
        {"instance_fleets": [fleet]},
        {"cluster_id": aws.start_user_cluster(instance_type)},
    ):
        assert create_platform(RunOptions("emr", runner_options=options)).get_conda_platform() == f"linux-{expected}"
