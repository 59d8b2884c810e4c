from tests.shapes import make_rings


def test_dbscan_stores_core_points_on_s3_and_predicts_from_them(aws, run_cli, write_table, tmp_path):
    path, options = write_table(make_rings(1000)[0]), ["--method", "dbscan", "--eps", 0.2, "--cell-rows", 200]
    run_cli("fit", path, *options, "-o", "s3://data/shapes", "-r", "emr")
    run_cli("fit", path, *options, "-o", tmp_path / "fitted")
    expected = (tmp_path / "fitted/labels.csv").read_bytes()
    for runner in "emr", "inline":
        run_cli("predict", "s3://data/shapes", path, "-o", tmp_path / runner, "-r", runner)
        assert (tmp_path / runner / "labels.csv").read_bytes() == expected
