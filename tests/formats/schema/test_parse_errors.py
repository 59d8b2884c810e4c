import io

from mrkmeans.formats.schema.parse_errors import make_corrupt_file_error


def test_corrupt_file_message_omits_python_object_repr():
    error = make_corrupt_file_error(EOFError(f"cannot read double from {io.BytesIO()}"))
    assert "(cannot read double from the data)" in str(error)
