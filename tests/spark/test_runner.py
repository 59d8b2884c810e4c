"""`-r spark` on a local master gives the inline runner's results, on local files and on a Hadoop file system."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mrjob.step import MRStep

import mrkmeans
from mrkmeans import KMeans, fit_model, predict_labels, update_model
from mrkmeans.drivers.runners import create_platform
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.errors import JobError, UserError
from mrkmeans.jobs.base import BlockJob
from mrkmeans.options.run import RunOptions

pytestmark = pytest.mark.spark

ROW_COUNT = 3000
# A sample this small makes the rounds run as jobs.
SMALL_SAMPLE = {"sample_rows": 500, "splits": 2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A local directory, which is also `viewfs://test/root`: a file system that only Hadoop's jars can reach."""
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def spark(root):
    from pyspark.sql import SparkSession

    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.hadoop.fs.viewfs.mounttable.test.link./root": root.as_uri(),
    }
    with SparkSession.builder.master("local[2,2]").config(map=settings).getOrCreate() as session:
        yield session


@pytest.fixture(scope="module")
def table(root):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)) + 5 * rng.integers(2, size=(ROW_COUNT, 2)), columns=["x", "y"])
    frame.assign(name=[f"word{i % 7} term{i % 5}" for i in range(ROW_COUNT)]).to_csv(root / "table.csv", index=False)
    return root / "table.csv"


def read_result(directory):
    """Return the labels and the centers of an output directory, which may have one label file or several."""
    paths = sorted([*directory.glob("labels.csv"), *directory.glob("labels/labels-*")])
    lines = [line for path in paths for line in path.read_text().splitlines() if not line.startswith("row,")]
    assert len(lines) == ROW_COUNT
    return lines, [path.read_text() for path in directory.glob("centers.csv")]


@pytest.mark.parametrize(
    "options",
    [
        {"k": 4},
        {"k": "auto"},
        {"k": 4, "method": "medoids"},
        {"k": 3, "balanced": True},
        {"k": 3, "text": "name"},
        {"method": "mean-shift", "bandwidth": 2, "max_rounds": 2},
    ],
    ids=str,
)
def test_fit_matches_inline(spark, table, tmp_path, options):
    for runner in "inline", "spark":
        fit_model(table, tmp_path / runner, runner=runner, **SMALL_SAMPLE, **options)
    assert read_result(tmp_path / "spark") == read_result(tmp_path / "inline")
    assert spark.range(3).count() == 3


@pytest.mark.parametrize(
    "options", [{"k": 4}, {"method": "dbscan", "eps": 0.3, "min_rows": 5, "cell_rows": 500}], ids=str
)
def test_hadoop_file_system_matches_inline(spark, table, root, tmp_path, options):
    name = tmp_path.name
    uri = f"viewfs://test/root/{name}"
    fit_model(table, tmp_path / "model", **SMALL_SAMPLE, **options)
    predict_labels(tmp_path / "model", table, tmp_path / "labels")
    fit_model("viewfs://test/root/table.csv", f"{uri}/model", runner="spark", **SMALL_SAMPLE, **options)
    predict_labels(f"{uri}/model", table, f"{uri}/labels", runner="spark", splits=2)
    for directory in "model", "labels":
        assert read_result(root / name / directory) == read_result(tmp_path / directory)
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_fuzzy_centers_match_inline_up_to_rounding(spark, table, tmp_path):
    inline, result = (
        fit_model(table, tmp_path / runner, runner=runner, k=3, method="fuzzy", max_rounds=2, **SMALL_SAMPLE)
        for runner in ("inline", "spark")
    )
    np.testing.assert_allclose(result.centers, inline.centers, rtol=1e-11)


def test_pack_sweep_update_and_estimator_match_inline(spark, table, tmp_path, run_cli):
    results = []
    for runner in "inline", "spark":
        run_cli("pack", table, "-r", runner, output=tmp_path / f"packed-{runner}")
        run_cli("sweep", tmp_path / f"packed-{runner}", "-k", "2..4", "-r", runner, output=tmp_path / f"sweep-{runner}")
        fit_model(table, tmp_path / runner, k=4)
        update_model(tmp_path / runner, tmp_path / f"packed-{runner}", tmp_path / f"new-{runner}", runner=runner)
        labels = KMeans(4, runner=runner).fit(pd.read_csv(table)[["x", "y"]].to_numpy()).labels_.tolist()
        results.append(
            [(tmp_path / path).read_text() for path in (f"sweep-{runner}/sweep.csv", f"new-{runner}/centers.csv")]
            + labels
        )
    assert results[0] == results[1]


def test_data_frame_in_and_out(spark, table, tmp_path):
    frame = spark.read.csv(str(table), header=True, inferSchema=True)
    expected = fit_model(table, tmp_path / "inline", k=4)
    assert fit_model(frame, tmp_path / "model", k=4).centers.tolist() == expected.centers.tolist()
    labels = predict_labels(tmp_path / "model", frame, tmp_path / "labels[1]").orderBy("row").collect()
    assert [row.cluster for row in labels] == pd.read_csv(tmp_path / "inline/labels.csv").cluster.tolist()
    with pytest.raises(UserError, match=r"spark\.master"):
        fit_model(frame, tmp_path / "other", k=4, spark_master="local[7]")


def run_custom_job(mapper, splits=((1,), (2,)), runner_options=None):
    """Run `mapper(job, values)` on a Hadoop file system, and return the output records and the side files."""

    class CustomJob(BlockJob):
        def steps(self):
            return [MRStep(mapper=lambda _, values: mapper(self, values))]

    platform = create_platform(RunOptions("spark"))
    platform.check_uri("viewfs://test/root")
    with platform.open_temporary_runner(0) as runner:
        directory = runner.run_job(CustomJob, runner.stage_split_descriptors(splits), JobSize(0))
        return list(runner.read_records(directory)), sorted(runner.storage.list_directory(directory))


def test_failed_attempt_leaves_no_output(spark):
    def fail_once(job, values):
        from pyspark import TaskContext

        attempt, (value,) = TaskContext.get().attemptNumber(), values
        with job.open_side_output_directory() as directory:
            (directory / f"side-{value}-{attempt}").write_text("rows")
        yield None, value
        if not attempt:
            os._exit(1)

    assert run_custom_job(fail_once) == ([1, 2], ["part-00000", "part-00001", "side-1-1", "side-2-1"])


def test_task_error_is_reported(spark):
    with pytest.raises(JobError, match="ZeroDivisionError"):
        run_custom_job(lambda job, values: [1 / 0])


def test_interrupt_cancels_the_job(spark, tmp_path):
    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    marker = tmp_path / "started"
    threading.Thread(target=lambda: (wait_until(marker.exists), os.kill(os.getpid(), signal.SIGINT))).start()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # PySpark's would cancel every job
    with pytest.raises(KeyboardInterrupt):
        run_custom_job(lambda job, values: (marker.touch(), time.sleep(300)))
    signal.signal(signal.SIGINT, previous_handler)
    wait_until(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


def test_killed_driver_resumes_under_spark_submit(table, tmp_path):
    arguments = [
        "fit",
        table,
        "-k",
        "9",
        "--plain",
        "--sample-rows",
        "500",
        "--max-rounds",
        "6",
        "-r",
        "spark",
        "--json",
    ]
    arguments += ["-o", tmp_path / "spark"]
    with subprocess.Popen([sys.executable, "-m", "mrkmeans", *arguments], start_new_session=True) as process:
        while not list(tmp_path.glob("spark/*/checkpoints/round-1")):
            assert process.poll() is None
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    submit = [Path(sys.executable).with_name("spark-submit"), "--master", "local[2]"]
    result = subprocess.run(
        [*submit, Path(mrkmeans.__path__[0], "__main__.py"), *arguments],
        env={**os.environ, "PYSPARK_PYTHON": sys.executable, "PYSPARK_DRIVER_PYTHON": sys.executable},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Resuming" in result.stdout + result.stderr
    fit_model(table, tmp_path / "inline", k=9, plain=True, sample_rows=500, max_rounds=6)
    assert read_result(tmp_path / "spark") == read_result(tmp_path / "inline")
    assert json.loads((tmp_path / "spark/model.json").read_text())["rounds"] == 6
