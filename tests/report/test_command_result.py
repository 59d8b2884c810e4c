import json

from mrkmeans import commands
from mrkmeans.options.request import Request


def test_fit_without_argparse_returns_the_same_result_as_the_cli(run_cli, write_table, tmp_path):
    input_path = write_table([[0, 0], [0, 1], [1, 0], [9, 9], [9, 8], [8, 9]])
    output_directory = tmp_path / "direct"
    result = commands.run_fit_command(
        Request([str(input_path)], str(output_directory), {"n_clusters": 2}, {"n_clusters"})
    )

    expected = run_cli("fit", input_path, "-k", 2)
    assert result.to_text() == expected.stdout.strip().replace(str(expected.directory), str(output_directory))
    assert result.to_html() == (expected.directory / "report.html").read_text(encoding="utf-8")
    expected_fields = json.loads(run_cli("fit", input_path, "-k", 2, "--json").stdout)
    ignored_fields = {"run": None, "output": None}
    assert json.loads(result.to_json("fit")) | ignored_fields == expected_fields | ignored_fields
