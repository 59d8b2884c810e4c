"""The input formats and their detection patterns. A format's module is imported only when a file needs it."""

import importlib
from typing import Any, NamedTuple


class InputFormat(NamedTuple):
    display_name: str  # used in messages
    module_name: str  # in this package
    reader_class_name: str  # the subclass of Reader in that module
    magic_pattern: bytes = b""  # a binary format: a regular expression for the file's first bytes
    suffix: str | tuple[str, ...] = ""  # selects the format regardless of the file's first bytes
    text_pattern: str | None = None  # a text format: a regular expression for the start of the decoded text
    record_class_names: tuple[str, ...] = ()  # other Record classes that the reader holds in its fields

    def load_reader_class(self) -> Any:
        """Import the format's module and return its Reader subclass."""
        return getattr(importlib.import_module(f"{__package__}.{self.module_name}"), self.reader_class_name)


# A line that is a vector, is Spark's `[key,[vector]]`, or starts with a list as mrjob's key, is delimited text.
_NOT_VECTOR = r"(?!\s*\[[^][{}\r\n]+(?:\[[^][{}\r\n]+\])?\](?:\t| *[\r\n]))"
# An object or an array, possibly after comments or a Markdown fence. The reader reports those as errors.
_JSON = _NOT_VECTOR + r'(?:\s*(?://|```).*\n)*\s*(?:\{\s*["}]|\[\s*(?:[-\d\[{]|$))'
_ARFF = r"(?i)(?:\s*%[^\r\n]*[\r\n])*\s*@relation\s"
# A label and a pair. Preceding lines may be comments, labels without pairs, or like `1 12:30`, which could be a time.
_LABEL, _TIME = r" *(?:[-+\d.,eE]+[ \t]+|\w+\t)?", r"\d\d?:[0-5]\d *[\r\n]"
_LIBSVM = (
    rf"(?:#[^\r\n]*[\r\n]|(?:[-+\d.]+ *)?[\r\n]|[-+\d.]+ {_TIME}){{0,1000}}"
    rf"{_LABEL}(?:qid:\d+\s|(?!{_TIME})\d+:[-+\d.eE]+(?:[ \t]+\d+:|[ \t]*(?:[#\r\n]|$)))"
)
DELIMITED_FORMAT = InputFormat(
    "CSV", "delimited", "DelimitedReader", text_pattern="", record_class_names=("Dialect", "VectorFormat")
)

# Binary formats are tried first, then text formats, each in this order.
INPUT_FORMATS = (
    # These two have no magic number, so their first bytes could match another format's.
    InputFormat(".fvecs", "vecs", "VecsReader", suffix=(".fvecs", ".ivecs", ".bvecs")),
    InputFormat(".fbin", "bin_vectors", "BinVectorReader", suffix=(".fbin", ".u8bin", ".i8bin")),
    InputFormat(".npy", "npy", "NpyReader", rb"\x93NUMPY", ".npy"),
    InputFormat(".npz", "npz", "NpzReader", suffix=".npz"),
    InputFormat("Parquet", "parquet", "ParquetReader", rb"PAR1[\0-\x1f\x7f-\xa0\xad]", ".parquet"),
    # A text file may also start with `ORC`, so the pattern requires a control character within the next 13 bytes.
    InputFormat("ORC", "orc", "OrcReader", rb"(?s)ORC.{0,12}[\0\4-\x08\x0e-\x1e]", ".orc"),
    InputFormat("Avro", "avro", "AvroReader", rb"Obj\x01", ".avro"),
    InputFormat("Arrow", "arrow_ipc", "ArrowIpcReader", rb"ARROW1\0|\xff{4}", (".arrow", ".arrows", ".feather")),
    InputFormat("JSON Lines", "jsonl", "JsonLinesReader", text_pattern=_JSON),
    InputFormat("ARFF", "arff", "ArffReader", text_pattern=_ARFF),
    InputFormat("libsvm", "libsvm", "LibsvmReader", text_pattern=_LIBSVM),
    DELIMITED_FORMAT,  # matches any text, so it comes last
)


def import_reader_record(tag: str) -> None:
    """Import the module of the format, if any, that defines the Record class named `tag`."""
    for input_format in INPUT_FORMATS:
        if tag in (input_format.reader_class_name, *input_format.record_class_names):
            input_format.load_reader_class()
