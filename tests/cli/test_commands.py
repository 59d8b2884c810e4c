import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from mrkmeans import KMeans
from tests import reference

PEOPLE = "name,age,income\nAnn,20,1000\nBo,22,90000\nCy,60,2000\nDi,62,91000\n"


@pytest.mark.parametrize(
    ("text", "k", "fragments"),
    [
        ("", 1, ["empty"]),
        ("x,y\n", 1, ["table-0.csv"]),
        ("x,y\n1,2\n3,4\n5\n7,8\n", 1, ["line 4"]),
        *(("x,y\n" + "1.5,2.5\n" * 20 + f"3,{field}\n", 1, ["line 22", "'y'"]) for field in ("oops", "", "NaN", "inf")),
        ("x,y\n1,2\n3,4\n", 0, ["-k", "0"]),
        ("x,y\n1,2\n3,4\n", 3, ["2 rows"]),
        ("x,y\n1,2\n3,1e200\n", 1, ["1e+200"]),
        ("x\n1e-200\n3e-200\n", 1, ["escale"]),
    ],
)
def test_invalid_input_gives_one_message_and_no_output(run_cli, write_table, text, k, fragments):
    result = run_cli("fit", write_table(text), "-k", k, status=2)
    assert all(fragment in result.stderr for fragment in fragments), result.stderr
    assert not result.directory.exists()


def test_missing_file_error_names_file(run_cli, tmp_path):
    assert "absent.csv" in run_cli("fit", tmp_path / "absent.csv", "-k", 2, status=2).stderr


def test_output_cannot_be_file_or_input_directory(run_cli, write_table):
    path = write_table(PEOPLE)
    for output in path, path.parent, path / "below":
        run_cli("fit", path, "-k", 2, output=output, status=2)
    assert path.read_text() == PEOPLE


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ("", "-k"),
        ("-k two", "-k"),
        ("-k 1" + "0" * 400, "-k"),
        ("-k 2 --tol nan", "--tol"),
        ("-k 2 --max-rounds 0", "--max-rounds"),
        ("-k 2 --seed -1", "--seed"),
        ("-k 2 --splits 0", "--splits"),
        ("-k 2 --num-cores -1", "--num-cores"),
        ("-k 2 --outliers 0.9", "--outliers"),
        ("-k 2 --init kmeans", "--init"),
        ("-k auto --method medoids", "medoids"),
        ("-k 2 --method fuzzy --plain", "--plain"),
        ("-k 2 --method fuzzy --outliers auto", "--outliers"),
        ("-k 2 --method medoids --metric cosine", "cosine"),
        ("-k 2 --plain --frontier-rows 9", "--frontier-rows"),
        ("-k 2 --fuzziness 2", "--fuzziness"),
        ("-k 2 --max-k 3", "--max-k"),
        ("-k 2 --lambda 3", "--lambda"),
        ("--method bisecting", "--lambda"),
        ("-k 2 --t1 2 --t2 1", "canopy"),
        ("--init canopy --t1 1 --t2 2", "--t2"),
        ("--init canopy --t1 1e200 --t2 1e200", "--t1"),
        ("-k 2 --columns height", "height"),
    ],
    ids=lambda text: text[:40],
)
def test_invalid_option_error_names_option(run_cli, write_table, options, fragment):
    assert fragment in run_cli("fit", write_table(PEOPLE), *options.split(), status=2).stderr


@pytest.mark.parametrize(("initial_centers", "options"), [([(1, 2)], ["-k", 2]), ([(0, 0)], ["--metric", "cosine"])])
def test_invalid_initial_centers_are_rejected(run_cli, write_table, initial_centers, options):
    assert (
        "--init"
        in run_cli(
            "fit", write_table([(1, 2), (3, 4)]), "--init", write_table(initial_centers), *options, status=2
        ).stderr
    )


def test_initial_centers_that_overflow_are_rejected(run_cli, write_table):
    assert (
        "init"
        in run_cli("fit", write_table([(1, 2), (3, 4)]), "--init", write_table([(1, 2), (1e200, 0)]), status=2).stderr
    )


def test_saved_centers_are_fixed_point(run_cli, write_table):
    path = write_table(reference.make_blobs(300, 3, 5))
    first_output = run_cli("fit", path, "-k", 5)
    second_output = run_cli("fit", path, "--init", first_output.directory / "centers.csv")
    assert (second_output.files["labels.csv"], second_output.model["rounds"]) == (first_output.files["labels.csv"], 1)


def test_missing_values_are_skipped_or_imputed(run_cli, write_table):
    path = write_table("x,y\n1.5,2\n3.5,\n5.5,NaN\ninf,4\n2.5,6\n")
    skipped_run = run_cli("fit", path, "-k", 1, "--missing", "skip")
    assert (skipped_run.labels.tolist(), skipped_run.centers.tolist()) == ([0, -1, -1, -1, 0], [[2, 4]])
    assert "3 skipped" in skipped_run.stdout
    imputed_run = run_cli("fit", path, "-k", 1, "--missing", "mean")
    assert (imputed_run.labels.tolist(), imputed_run.centers.tolist()) == ([0] * 5, [[3.25, 4]])
    assert run_cli("predict", imputed_run.directory, write_table("x,y\n3.25,\n")).read_column("distance") == ["0"]


def test_predict_can_skip_every_row(run_cli, write_table):
    model_directory = run_cli("fit", write_table(PEOPLE), "-k", 2).directory
    assert run_cli(
        "predict", model_directory, write_table("age,income\n3,\n,4\n"), "--missing", "skip"
    ).labels.tolist() == [
        -1,
        -1,
    ]


def test_ids_pass_through_verbatim(run_cli, write_table):
    result = run_cli(
        "fit", write_table('code,id,name,x\n007,9007199254740993,"Doe, J",1.5\n008,9007199254740995,Al,2\n'), "-k", 1
    )
    assert result.model["columns"] == ["x"]
    assert [result.read_column(name)[0] for name in ("code", "id", "name")] == ["007", "9007199254740993", "Doe, J"]


def test_files_with_headers_can_be_split_mid_file(run_cli, write_table):
    points = reference.make_blobs(30, 2, 2)
    result = run_cli("fit", *map(write_table, np.split(points, 3)), "-k", 2, "--splits", 7)
    assert result.read_column("row") == [str(row) for row in range(30)]
    reference.assert_fixed_point(points, result.centers, result.labels)


def test_cosine_averages_directions_and_skips_zero_row(run_cli, write_table):
    result = run_cli("fit", write_table([(100, 0), (0, 0), (0, 1)]), "-k", 1, "--metric", "cosine")
    np.testing.assert_allclose(result.centers, [[0.5**0.5] * 2])
    assert (result.labels.tolist(), result.model["skipped"]) == ([0, -1, 0], 1)


def test_scaled_centers_are_reported_in_input_units(run_cli, write_table):
    points = reference.make_blobs(300, 3, 4) * [1, 1e6, 0] + [1e9, 0, 0.1]
    result = run_cli("fit", write_table(points), "-k", 4, "--scale", "standard")
    np.testing.assert_allclose(result.model["scale"], [*points.std(axis=0)[:2], 1])
    np.testing.assert_allclose(result.centers, [points[result.labels == cluster].mean(axis=0) for cluster in range(4)])
    assert "variance" not in result.stdout


def test_weight_column_gives_weighted_mean(run_cli, write_table):
    result = run_cli("fit", write_table("x,w\n0.5,3\n4.5,1\n100,0\n"), "-k", 1, "--weight", "w")
    assert (result.centers.tolist(), result.model["sse"], result.labels.tolist()) == ([[1.5]], 12, [0, 0, 0])


def test_summary_names_column_that_dominates_variance(run_cli, write_table):
    assert re.search(r"income .*99\.9% .*variance", run_cli("fit", write_table(PEOPLE), "-k", 2).stdout)


def test_predict_matches_columns_by_name_and_applies_scaling(run_cli, write_table):
    fit_run = run_cli("fit", write_table(PEOPLE), "-k", 4, "--scale", "standard")
    path = write_table("income,note,age\n1000,old,61\n91000,young,21\n")
    assert run_cli("predict", fit_run.directory, path).labels.tolist() == fit_run.labels[[2, 1]].tolist()
    assert "'age'" in run_cli("predict", fit_run.directory, write_table("income,height\n1,2\n"), status=2).stderr


def test_formulas_are_escaped_in_csv_and_unchanged_in_parquet(run_cli, write_table):
    path = write_table(PEOPLE.replace("Ann", "=1+1").replace("Bo", "-Bo"))
    result = run_cli("fit", path, "-k", 4, "--method", "medoids")
    assert result.read_column("name")[:2] == ["'=1+1", "-Bo"]
    assert "'=1+1" in result.read_column("name", "medoids.csv")
    assert re.search(r"\b1 .*(formula|spreadsheet)", result.stdout)
    directory = run_cli("predict", result.directory, path, "--labels", "parquet", "--splits", 3).directory
    labels = pq.read_table(directory / "labels.parquet").to_pydict()
    assert (labels["name"][:2], labels["cluster"]) == (["=1+1", "-Bo"], result.labels.tolist())


def test_passthrough_names_do_not_collide_with_output_columns(run_cli, write_table):
    path = write_table("row,cluster,membership_0,x\na,b,c,1.5\nd,e,f,2.5\n")
    for method, file_name in ("fuzzy", "labels.csv"), ("medoids", "medoids.csv"):
        header = run_cli("fit", path, "-k", 1, "--method", method).files[file_name].splitlines()[0].split(b",")
        assert len(set(header)) == len(header), header


def test_dry_run_writes_nothing(run_cli, write_table):
    assert not run_cli("fit", write_table(PEOPLE), "-k", 2, "--dry-run").directory.exists()


def test_column_list_options_can_be_repeated(run_cli, write_table):
    path = write_table("a,b,c\n1.5,2.5,3.5\n4.5,5.5,6.5\n")
    assert run_cli("fit", path, "-k", 1, "--keep", "a", "--keep", "b").model["columns"] == ["c"]
    assert run_cli("fit", path, "-k", 1, "--columns", "a", "--columns", "b,c").model["columns"] == ["a", "b", "c"]


def test_summary_counts_skipped_lines_and_files(run_cli, write_table):
    paths = write_table("Sales by region\nx,y\n1,2\n\n3,4\n,\n"), write_table("x,y\n")
    fit_run = run_cli("fit", *paths, "-k", 2)
    for result in fit_run, run_cli("predict", fit_run.directory, *paths), run_cli("sweep", *paths, "-k", "1..2"):
        assert re.search(r"1 \w+ line, 2 \w+ lines, 1 empty file", result.stdout)


def test_output_can_be_inside_input_directory(run_cli, write_table):
    directory = write_table(PEOPLE, name="in/people.csv").parent
    first_output = run_cli("fit", directory, "-k", 2, output=directory / "result").files
    assert run_cli("fit", directory, "-k", 2, output=directory / "result").files == first_output


def test_estimator_loads_command_line_options(run_cli, write_table):
    loaded_model = KMeans.load(
        run_cli("fit", write_table(reference.make_blobs(100, 2, 2)), "-k", 2, "--outliers", 0.07, "--seed", 5).directory
    )
    assert (loaded_model.outliers, loaded_model.random_state) == (0.07, 5)


def test_fit_ignores_low_cardinality_column_that_is_not_selected(run_cli, write_table):
    path = write_table("id,plan,x\n" + "".join(f"u{i},{'ab'[i % 2]},{i % 7}.5\n" for i in range(40)))
    result = run_cli("fit", path, "-k", 2, "--columns", "x", "--keep", "id")
    assert result.files["labels.csv"].startswith(b"row,id,cluster") and "--categories" not in result.stdout
