from tests.input_types import write_input


def test_packed_text_labels_match_inline_run(aws, run_cli, tmp_path):
    path, options = write_input("text", tmp_path)
    options += ["--sample-rows", 100, "--max-rounds", 1]
    run_cli("pack", path, "--text", options[options.index("--text") + 1], "-o", "s3://data/packed", "-r", "emr")
    run_cli("fit", "s3://data/packed", *options, "-o", tmp_path / "emr", "-r", "emr")
    run_cli("fit", path, *options, "-o", tmp_path / "inline")
    assert (tmp_path / "emr/labels.csv").read_bytes() == (tmp_path / "inline/labels.csv").read_bytes()
