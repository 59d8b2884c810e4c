"""Text, categorical, geographic and sparse input, on nodes without installed libraries."""

import numpy as np
import pytest
import scipy.sparse

from tests.input_types import INPUT_TYPES, write_input

pytestmark = pytest.mark.hadoop


@pytest.mark.parametrize(
    "input_type", [name if name == "text" else pytest.param(name, marks=pytest.mark.full) for name in INPUT_TYPES]
)
def test_labels_match_inline_run(cluster, run_cli, tmp_path, input_type):
    path, options = write_input(input_type, tmp_path)
    if input_type == "text":  # add enough distinct tokens for the token counts to span several record lines
        with open(path, "a") as file:
            file.writelines(f"r{i}," + " ".join(f"rare{i}x{j}" for j in range(500)) + "\n" for i in range(100))
    else:
        options += ["--sample-rows", 100, "--max-rounds", 1]
    cluster.run_command("fit", path, *options, "-o", tmp_path / "hadoop", *cluster.options)
    assert (tmp_path / "hadoop/labels.csv").read_bytes() == run_cli("fit", path, *options).files["labels.csv"]


@pytest.mark.full
def test_packed_sparse_rows_are_read_in_place_with_multiline_centers(cluster, run_cli, tmp_path):
    rows = scipy.sparse.random(300, 200_000, 0.003, "csr", random_state=np.random.default_rng(0))
    scipy.sparse.save_npz(path := tmp_path / "rows.npz", rows)
    options = ["-k", 3, "--sample-rows", 100, "--max-rounds", 1]
    cluster.run_command("pack", path, "-o", "hdfs:///packed-sparse", *cluster.options)
    cluster.run_command("fit", "hdfs:///packed-sparse", *options, "-o", tmp_path / "hadoop", *cluster.options)
    assert (tmp_path / "hadoop/labels.csv").read_bytes() == run_cli("fit", path, *options).files["labels.csv"]
