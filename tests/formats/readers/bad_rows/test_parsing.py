"""Tests of --bad-rows. The reference result is a fit on the same table without the bad rows."""

import gzip
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mrkmeans import KMeans
from mrkmeans.errors import UserError
from mrkmeans.formats.readers.delimited import DelimitedReader

POINTS = np.random.default_rng(0).integers(0, 64, (60, 2)) / 64 + 10 * (np.arange(60) % 2)[:, None]
CSV_LINES = [f"n{i},{x},{y}".encode() for i, (x, y) in enumerate(POINTS)]
JSONL_LINES = [json.dumps({"name": f"n{i}", "x": x, "y": y}).encode() for i, (x, y) in enumerate(POINTS.tolist())]
# Maps each bad line to its expected `name` in the labels.
BAD_CSV_LINES = {b"b,1.5,oops": "b", b"=1+1": "", b"a,1e80,2,3": "", b"caf\xe9,1,2": "", b'"a"b,1,2': ""}
BAD_JSONL_LINES = {
    b'{"name": "b", "x": "?!", "y": 1}': "b",
    b'{"name": "c", "x": 1': "",
    b"[1]": "",
    b'{"\xff": 1}': "",
}


def join_lines(lines):
    return b"".join(row + b"\n" for row in lines)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("header", "valid_lines", "bad_lines"),
    [([b"name,x,y"], CSV_LINES, BAD_CSV_LINES), ([], JSONL_LINES, BAD_JSONL_LINES)],
)
def test_bad_lines_do_not_affect_other_rows(run_cli, write_file, monkeypatch, seed, header, valid_lines, bad_lines):
    options = "-k", 2, "--missing", "mean", "--scale", "standard"
    expected = run_cli("fit", write_file(join_lines(header + valid_lines), "valid"), *options)
    rng, rows = np.random.default_rng(seed), list(valid_lines)
    for line in [*bad_lines] * 2:
        rows.insert(rng.integers(len(rows) + 1), line)
    monkeypatch.setattr("mrkmeans.formats.readers.bad_rows.INITIAL_RETRY_LINES", 3)
    path = write_file(gzip.compress(join_lines(header + rows)) if seed == 2 else join_lines(header + rows), "invalid")
    result = run_cli("fit", path, *options, "--bad-rows", 2 * len(bad_lines), "--splits", 1 + 4 * seed)
    is_bad = np.array([row in bad_lines for row in rows])
    assert (result.labels[is_bad] == -1).all() and result.labels[~is_bad].tolist() == expected.labels.tolist()
    assert [name for name, row in zip(result.read_column("name"), rows) if row in bad_lines] == [
        bad_lines[row] for row in rows if row in bad_lines
    ]
    assert result.read_column("line", "rejected.csv") == [str(i + 1 + len(header)) for i in np.flatnonzero(is_bad)]
    assert (result.model["rejected"], result.model["skipped"]) == (2 * len(bad_lines), 0)
    assert f"{2 * len(bad_lines)} rejected" in result.stdout
    for name in "centers", "fill", "scale", "sse":
        np.testing.assert_allclose(result.model[name], expected.model[name], rtol=1e-12)


@pytest.mark.parametrize("splits", [1, 7])
def test_exceeding_limit_reports_first_excess_row(run_cli, write_file, splits):
    paths = [
        write_file(join_lines([b"name,x,y", *CSV_LINES[:30], b"a", *CSV_LINES[30:], b"b,1,z", b"c"]), name)
        for name in "12"
    ]
    stderr = run_cli("fit", *paths, "-k", 2, "--bad-rows", 4, "--splits", splits, status=2).stderr
    assert f"{paths[1]}, line 63, column 'y': 'z'" in stderr
    assert re.search(r"\b5\b.*--bad-rows\D+4\b", stderr.partition("'z'")[2])
    assert "--bad-rows N" in run_cli("fit", *paths, "-k", 2, "--splits", splits, status=2).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (join_lines([b"name,x,y", *CSV_LINES * 2, b'"open,1,2', *CSV_LINES]), "closed"),
        (
            join_lines([b"name,x,y", *CSV_LINES * 2, b'"open,1,2', *CSV_LINES[:5], b'shut",1,2', *CSV_LINES]),
            "--quote '",
        ),
        (gzip.compress(join_lines([b"name,x,y", *CSV_LINES]))[:-20], "is corrupt"),
        (join_lines([b"n\xe4me,x,y", *CSV_LINES]), "--encoding"),
    ],
    ids=["unclosed", "stray", "truncated", "header"],
)
@pytest.mark.parametrize("max_bad_rows", [0, 1000])
def test_errors_that_obscure_row_boundaries_are_always_fatal(run_cli, write_file, content, cause, max_bad_rows):
    stderr = run_cli("fit", write_file(content), "-k", 2, "--bad-rows", max_bad_rows, status=2).stderr
    assert cause in stderr and "--bad-rows" not in stderr


def test_multiline_rows_are_preserved_and_rejected_csv_is_escaped(run_cli, write_file, monkeypatch):
    monkeypatch.setattr("mrkmeans.formats.readers.bad_rows.INITIAL_RETRY_LINES", 1)
    rows = [b"name,x,y", *CSV_LINES, b"=A1", b'"a\nb\nc",1,2', b"", b'"d\ne",1,z', b"\t=A1", b"w" * 900]
    result = run_cli("fit", write_file(join_lines(rows)), "-k", 2, "--bad-rows", 4)
    assert result.read_column("name")[60:] == ["", "a\nb\nc", "d\ne", "", ""]
    assert result.read_column("line", "rejected.csv") == ["62", "67", "69", "70"]
    assert result.read_column("text", "rejected.csv") == ["'=A1", '"d\\ne",1,z', "\\t=A1", "w" * 497 + "..."]


def test_predict_and_sweep_skip_invalid_parquet_values(run_cli, tmp_path):
    vectors, weights = POINTS.tolist(), [1.0] * 60
    vectors[1], vectors[7], weights[40] = [1.0], [1.0, np.inf], -1
    pq.write_table(pa.table({"id": range(60), "v": vectors, "w": weights}), path := tmp_path / "in.parquet")
    fit_result = run_cli("fit", path, "-k", 2, "--weight", "w", "--bad-rows", 3, "--labels", "parquet")
    labels = pq.read_table(fit_result.directory / "labels.parquet").to_pydict()
    assert labels["id"] == list(range(60)) and np.flatnonzero(np.array(labels["cluster"]) < 0).tolist() == [1, 7, 40]
    for result in (
        run_cli("predict", fit_result.directory, path, "--bad-rows", 2),
        run_cli("sweep", path, "-k", "2..3", "--keep", "w", "--bad-rows", 2),
    ):
        assert result.read_column("line", "rejected.csv") == ["1", "7"]
        assert re.search(r"Bad rows: +2\b", result.stdout)


@pytest.mark.parametrize("input_type", ["array", "frame", "npy", "local_runner"])
def test_estimator_lists_rejected_rows(tmp_path, input_type):
    input_data, extra_options = np.insert(POINTS, 5, [np.nan, 1e6], axis=0), {}
    if input_type == "npy":
        np.save(tmp_path / "in.npy", input_data)
        input_data = tmp_path / "in.npy"
    elif input_type != "array":
        input_data = pd.DataFrame(
            {"x": ["oops" if np.isnan(x) else str(x) for x in input_data[:, 0]], "y": input_data[:, 1]}
        )
        extra_options = {
            "missing": "mean",
            **({"runner": "local", "splits": 1} if input_type == "local_runner" else {}),
        }
    fitted_model, expected = KMeans(2, bad_rows=1, **extra_options).fit(input_data), KMeans(2).fit(POINTS)
    assert (
        fitted_model.labels_.tolist()
        == np.insert(expected.labels_, 5, -1).tolist()
        == fitted_model.predict(input_data).tolist()
    )
    assert [row.line_number for row in fitted_model.rejected_] == [5] and fitted_model.inertia_ == pytest.approx(
        expected.inertia_
    )


def test_rejects_limit_out_of_range():
    with pytest.raises(UserError, match=r"bad.rows.*100,000"):
        KMeans(2, bad_rows=100_001).fit(POINTS)


def test_reparsed_bytes_are_bounded_for_many_bad_lines(run_cli, write_file, monkeypatch):
    parsed_byte_counts, original_parse_rows = [], DelimitedReader.parse_rows
    monkeypatch.setattr(
        DelimitedReader,
        "parse_rows",
        lambda *arguments: parsed_byte_counts.append(len(arguments[-1])) or original_parse_rows(*arguments),
    )
    content = join_lines([b"name,x,y", *[*CSV_LINES * 5, b"short"] * 50])
    run_cli("fit", write_file(content), "-k", 2, "--bad-rows", 50, "--labels", "none")
    assert sum(parsed_byte_counts) < 6 * len(content)


def test_row_remains_rejected_when_partition_key_is_clustered(run_cli, write_file):
    for key in 1, 2:
        path = write_file(join_lines([b"name,x,y", *CSV_LINES, b"short"]), f"in/k={key}/part")
    result = run_cli("fit", path.parents[1], "-k", 2, "--columns", "k,x", "--bad-rows", 2)
    assert np.flatnonzero(result.labels < 0).tolist() == [60, 121] and result.read_column("name")[60] == ""


ARFF_HEADER = "@relation r\n@attribute x numeric\n@attribute y numeric\n@data\n"


@pytest.mark.parametrize("bad_index", [0, 1, 60])
@pytest.mark.parametrize(
    ("header", "line_template", "bad_line"),
    [
        ("", '{{"x": {}, "y": {}}}', "oops"),
        ("", "1 1:{} 2:{}", "1 1:x"),
        ("", "key\t{},{}", "key\t1.5,2.5,3.5"),
        ("", "key\t{},{}", "key\t1.5,x"),
        ("", "a\x01{}\x02{}", "a\x011.5"),
        ("", "{},{}", "1.5,2.5,3.5"),
        ("name,v\n", 'a,"[{}, {}]"', "a"),
        ("name,v\n", 'a,"[{}, {}]"', 'a,"[1, 2"'),
        (ARFF_HEADER, "{},{}", "1"),
    ],
)
def test_every_text_format_skips_bad_line_in_schema_sample(write_file, header, line_template, bad_line, bad_index):
    rows = [line_template.format(*point) for point in POINTS]
    rows.insert(bad_index, bad_line)
    fitted_model = KMeans(2, bad_rows=1).fit(write_file(header + "\n".join(rows) + "\n", "in"))
    assert [(row.line_number, row.text) for row in fitted_model.rejected_] == [
        (header.count("\n") + bad_index + 1, bad_line)
    ]
    np.testing.assert_allclose(fitted_model.cluster_centers_, [POINTS[::2].mean(axis=0), POINTS[1::2].mean(axis=0)])
