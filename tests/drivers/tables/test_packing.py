import pytest

from mrkmeans.cli import run_command
from tests.input_types import write_input


@pytest.mark.parametrize(
    ("input_type", "expected_description"),
    [("text", "documents"), ("mixed", "rows of 3 columns"), ("sparse", "rows of 100,000 columns")],
)
def test_progress_message_describes_packed_rows(tmp_path, capsys, input_type, expected_description):
    path, options = write_input(input_type, tmp_path)
    assert run_command(["fit", *map(str, [path, *options, "-o", tmp_path / "out", "--no-conf"])]) == 0
    assert f"Packed 300 {expected_description}\n" in capsys.readouterr().err
