import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans.drivers.runners.base import Runner
from mrkmeans.drivers.runners.mrjob_internals import UNCOMPRESSED_OUTPUT_JOBCONF

pytestmark = pytest.mark.hadoop
full = pytest.mark.full
ROOT = Path(__file__).parents[2]
SHELL_METACHARACTERS = """it's a "$HOME" `x`"""


def write_csv(path, points, first_index=0, header="name,x,y,z\n", line_ending="\n"):
    lines = (f"n{first_index + i}," + ",".join(map(repr, row)) + line_ending for i, row in enumerate(points.tolist()))
    Path(path).write_bytes((header + "".join(lines)).encode())
    return path


def read_centers_and_labels(directory, labels_name="labels.csv"):
    return json.loads((directory / "model.json").read_text())["centers"], (directory / labels_name).read_bytes()


def test_multiple_splits_and_reducers_match_inline_labels(cluster, make_blobs, tmp_path):
    header = 'Exported today\r\n\r\nname,"a ""b"" $c",it\'s y,z\r\n'
    table = write_csv(tmp_path / "t.csv", make_blobs(20_000), header=header, line_ending="\r\n")
    cluster.run_fs("-mkdir", f"/{SHELL_METACHARACTERS}")
    cluster.upload_file(table, f"/{SHELL_METACHARACTERS}/my table.csv")
    options = ["-k", 5, "--sample-rows", 2000, "--columns", '"a ""b"" $c",it\'s y,z']
    work_options = ["--hadoop-tmp-dir", "hdfs:///custom-work"]
    job_count, output = len(cluster.list_jobs()), f"hdfs:///{SHELL_METACHARACTERS}/the result"

    cluster.run_command(
        "fit",
        f"hdfs:///{SHELL_METACHARACTERS}/my table.csv",
        "-o",
        output,
        *options,
        *cluster.options,
        *work_options,
        "--splits",
        3,
    )
    cluster.run_command("fit", table, "-o", tmp_path / "inline", *options)

    assert cluster.read_labels(output) == (tmp_path / "inline/labels.csv").read_text()
    assert cluster.run_fs("-cat", f"{output}/centers.csv") == (tmp_path / "inline/centers.csv").read_text()
    pack_log, _, first_step_log, *_ = map(cluster.read_master_log, cluster.list_jobs()[job_count:])
    assert "Number of splits = 3" in pack_log
    assert "mrkmeans PackJob" in (cluster.directory / "logs/resourcemanager.log").read_text()
    assert re.search(r"Number of reduces for job \S+ = 2", first_step_log)
    assert "mrkmeans-" not in cluster.run_fs("-ls", "/custom-work")


def test_auto_k_on_uploaded_input_matches_inline_result(cluster, make_blobs, tmp_path):
    table = write_csv(tmp_path / f"{SHELL_METACHARACTERS}.csv", make_blobs(3000, spread=30))
    for name, runner_options in ("hadoop", cluster.options), ("inline", []):
        # With all the rows in its sample, the driver would not launch the split/merge job.
        cluster.run_command(
            "fit", table, "-k", "auto", "--sample-rows", 1000, "-o", tmp_path / f"{name} #1", *runner_options
        )
    assert read_centers_and_labels(tmp_path / "hadoop #1") == read_centers_and_labels(tmp_path / "inline #1")
    assert len(read_centers_and_labels(tmp_path / "hadoop #1")[0]) == 5


@full
def test_mixed_formats_preserve_order_and_predict_matches_inline(cluster, make_blobs, tmp_path):
    points, directory = make_blobs(4000), tmp_path / "in"
    directory.mkdir()
    write_csv(directory / "a.csv", points[:3000])
    (directory / "b,{1}.csv.gz").write_bytes(gzip.compress(write_csv(tmp_path / "b", points[3000:3500]).read_bytes()))
    columns = {"z": points[3500:, 2], "name": ["p\r\nq"] * 500, "x": points[3500:, 0], "y": points[3500:, 1]}
    pq.write_table(pa.table(columns), directory / "c.parquet", row_group_size=100)
    (directory / "_SUCCESS").touch()
    cluster.run_fs("-put", str(directory), "/mixed")

    options = ["-k", 5, "--scale", "standard"]
    cluster.run_command("fit", "hdfs:///mixed", "-o", tmp_path / "hadoop", *options, *cluster.options, "--splits", 3)
    cluster.run_command("fit", directory, "-o", tmp_path / "inline", *options)
    assert read_centers_and_labels(tmp_path / "hadoop") == read_centers_and_labels(tmp_path / "inline")

    cluster.upload_file(tmp_path / "inline/model.json", "/model.json")
    options = ["-o", "hdfs:///predicted", "--labels", "parquet", *cluster.options]
    cluster.run_command("predict", "hdfs:///model.json", "hdfs:///mixed/*", *options)
    cluster.run_fs("-get", "/predicted/labels", str(tmp_path))
    cluster.run_command(
        "predict", tmp_path / "inline", directory, "-o", tmp_path / "inline-predicted", "--labels", "parquet"
    )
    assert pq.read_table(tmp_path / "labels").sort_by("row") == pq.read_table(
        tmp_path / "inline-predicted/labels.parquet"
    )


@full
def test_late_quoted_newline_repacks_file_unsplit(cluster, make_blobs, tmp_path):
    table = write_csv(tmp_path / "t.csv", make_blobs(30_000))
    table.write_bytes(table.read_bytes().replace(b"n25000,", b'"two\r\nlines",'))
    cluster.run_command("fit", table, "-k", 3, "-o", tmp_path / "hadoop", *cluster.options, "--splits", 2)
    cluster.run_command("fit", table, "-k", 3, "-o", tmp_path / "inline")
    assert read_centers_and_labels(tmp_path / "hadoop") == read_centers_and_labels(tmp_path / "inline")


@full
def test_parse_error_has_absolute_line_number(cluster, make_blobs, tmp_path):
    table = write_csv(tmp_path / "t.csv", make_blobs(30_000))
    table.write_bytes(table.read_bytes().replace(b"n25000,", b"n25000,oops"))
    cluster.upload_file(table, "/bad.csv")
    command_output = cluster.run_command(
        "fit", "hdfs:///bad.csv", "-k", 3, "-o", "hdfs:///bad", *cluster.options, "--splits", 3, status=2
    )
    assert "hdfs:///bad.csv, line 25002, column 'x'" in command_output


@full
def test_failed_task_reports_python_error(cluster, tmp_path):
    command_output = cluster.run_command(
        "fit", ROOT / "data/iris.csv", "-k", 3, "-o", tmp_path / "out", *cluster.minimal_python_options, status=1
    )
    assert "ModuleNotFoundError: No module named 'numpy'" in command_output
    assert "--python-bin" in command_output


@full
def test_output_directory_with_user_files_is_unchanged(cluster):
    cluster.run_fs("-mkdir", "/user-files")
    cluster.upload_file(ROOT / "data/iris.csv", "/user-files/model.json")
    command_output = cluster.run_command(
        "fit", ROOT / "data/iris.csv", "-k", 3, "-o", "hdfs:///user-files", *cluster.options, status=2
    )
    assert "model.json" in command_output
    assert cluster.run_fs("-cat", "/user-files/*") == (ROOT / "data/iris.csv").read_text()


@full
def test_killed_task_and_driver_do_not_change_result(cluster, make_blobs, tmp_path):
    table = write_csv(tmp_path / "t.csv", make_blobs(60_000))
    options = ["-k", 5, "--init", "k-means++", "--max-rounds", 2]
    command = ["fit", table, "-o", "hdfs:///killed", *options, *cluster.options, "--splits", 2]
    job_count = len(cluster.list_jobs())

    # Each task first sleeps, so that it is still running when the kill request arrives.
    driver = cluster.start_command(*command, "--setup", "sleep 4")
    job_id = cluster.wait_until(lambda: cluster.list_jobs()[job_count + 1 :])[0]
    attempt_prefix = f"attempt{job_id[3:]}_m_000000_"
    cluster.wait_until(
        lambda: (
            f"{attempt_prefix}0 TaskAttempt Transitioned from ASSIGNED to RUNNING" in cluster.read_master_log(job_id)
        )
    )
    subprocess.run(["hadoop", "job", "-kill-task", f"{attempt_prefix}0"], check=True, capture_output=True)
    assert "hdfs:///killed" in cluster.run_command(*command, status=4)
    cluster.wait_until(lambda: cluster.list_jobs()[job_count + 3 :])  # the second round, which outlives its driver
    driver.kill()
    driver.communicate()
    assert f"{attempt_prefix}1 TaskAttempt Transitioned from SUCCESS_FINISHING_CONTAINER" in cluster.read_master_log(
        job_id
    )

    command_output = cluster.run_command(*command)
    cluster.run_command("fit", table, "-o", tmp_path / "inline", *options)
    assert "Resuming" in command_output
    assert "Packing" not in command_output
    assert cluster.read_labels("hdfs:///killed") == (tmp_path / "inline/labels.csv").read_text()


@full
@pytest.mark.parametrize(
    "options",
    [
        ["-k", 3, "--method", "medoids", "--outliers", "auto"],
        ["-k", 3, "--method", "fuzzy", "--missing", "mean"],
        ["-k", 3, "--metric", "cosine", "--weight", "petal_width", "--init", "canopy", "--max-rounds", 1],
    ],
    ids=["medoids", "fuzzy", "cosine"],
)
def test_every_method_matches_inline_clusters(cluster, tmp_path, options):
    label_tables = []
    for name, runner_options in ("hadoop", cluster.options), ("inline", []):
        cluster.run_command(
            "fit", ROOT / "data/iris.csv", "-o", tmp_path / name, "--labels", "parquet", *options, *runner_options
        )
        label_tables.append(pq.read_table(tmp_path / name / "labels.parquet"))
    assert label_tables[0]["cluster"] == label_tables[1]["cluster"]
    np.testing.assert_allclose(label_tables[0]["distance"], label_tables[1]["distance"], atol=1e-9)


@full
def test_sweep_matches_inline_scores(cluster, tmp_path):
    for name, runner_options in ("hadoop", cluster.options), ("inline", []):
        cluster.run_command("sweep", ROOT / "data/iris.csv", "-k", "2..4", "-o", tmp_path / name, *runner_options)
    tables = [np.loadtxt(tmp_path / name / "sweep.csv", delimiter=",", skiprows=1) for name in ("hadoop", "inline")]
    np.testing.assert_allclose(*tables)


@full
def test_documented_streaming_command_runs(cluster):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)
    (script,) = [block for block in blocks if "hadoop jar" in block]
    script = script.replace("python3", sys.executable)  # an interpreter that has mrjob
    process = subprocess.run(["sh", "-ec", script], cwd=ROOT, capture_output=True, text=True)
    assert '["mean", [0, [12.5, 11.0]]]' in process.stdout, process.stderr


@full
def test_rejected_container_request_error_has_remedy(cluster, tmp_path):
    options = [*cluster.minimal_python_options, "-D", "yarn.app.mapreduce.am.resource.mb=999999"]
    command_output = cluster.run_command(
        "fit", ROOT / "data/iris.csv", "-k", 3, "-o", tmp_path / "out", *options, status=1
    )
    assert re.search(r"\d MB", command_output) and "mapreduce.job.queuename" in command_output


@full
def test_compressed_job_output_does_not_change_result(cluster, run_cli, monkeypatch):
    """The patched jobconf simulates a site whose configuration marks output compression as final."""

    def record_part_names(self, directory, *pattern, read_records=Runner.read_records):
        file_names.update(self.storage.list_directory(directory))
        return read_records(self, directory, *pattern)

    file_names, command = set(), ["fit", ROOT / "data/iris.csv", "-k", 3]
    inline_result = run_cli(*command)
    monkeypatch.setitem(UNCOMPRESSED_OUTPUT_JOBCONF, "mapreduce.output.fileoutputformat.compress", "true")
    monkeypatch.setattr(Runner, "read_records", record_part_names)
    assert read_centers_and_labels(run_cli(*command, *cluster.options).directory) == read_centers_and_labels(
        inline_result.directory
    )
    assert {name for name in file_names if name.startswith("part-")} == {"part-00000.deflate"}


@pytest.mark.full
def test_partitioned_seeding_with_probes_matches_inline(cluster, run_cli, tmp_path):
    np.save(path := tmp_path / "vectors.npy", np.random.default_rng(0).standard_normal((5000, 32), np.float32))
    options = [path, "-k", 256, "--probes", 2, "--max-rounds", 1, "--tol", 0.05, "--sample-rows", 1500]
    cluster.run_command("fit", *options, *cluster.options, "-o", "hdfs:///probes")
    assert cluster.read_labels("/probes").encode() == run_cli("fit", *options).files["labels.csv"]


@full
def test_update_in_place_on_hdfs_matches_inline_and_detects_a_repeated_batch(cluster, make_blobs, tmp_path):
    points, inline_directory, model_uri = make_blobs(4000), tmp_path / "inline", "hdfs:///updated-model"
    batch = write_csv(tmp_path / "batch.csv", points[2000:], first_index=2000)
    cluster.run_command("fit", write_csv(tmp_path / "training.csv", points[:2000]), "-k", 5, "-o", inline_directory)
    cluster.run_fs("-put", str(inline_directory), model_uri)
    cluster.upload_file(batch, "/update-batch.csv")
    # With all the rows in its sample, the driver would not launch a job for each round.
    options = ["--decay", 0.5, "--sample-rows", 500, "--max-rounds", 2]
    cluster.run_command("update", inline_directory, batch, "-o", inline_directory, *options)

    for _ in range(2):  # the second run repeats the batch
        cluster.run_command(
            "update", model_uri, "hdfs:///update-batch.csv", "-o", model_uri, *options, *cluster.options, "--splits", 2
        )
        assert len(json.loads(cluster.run_fs("-cat", f"{model_uri}/model.json"))["batches"]) == 2
        assert cluster.run_fs("-cat", f"{model_uri}/centers.csv") == (inline_directory / "centers.csv").read_text()
        assert cluster.read_labels(model_uri) == (inline_directory / "labels.csv").read_text()
