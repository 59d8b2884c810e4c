import numpy as np
import pandas as pd
import pytest

from mrkmeans.core.data.rows import is_rejected
from mrkmeans.errors import UserError
from mrkmeans.formats.readers.bad_rows import BadRowCollector
from mrkmeans.formats.readers.data_frames import read_data_frame
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.options.read import ReadOptions
from mrkmeans.storage.local import find_local_files

TABLE = pd.DataFrame(
    {
        "doc": ["red apples, 12; 3", None, "green 7 pears", "plums, 4 figs"] * 10,
        "color": pd.Categorical(["red", "blue", None, "red"] * 10),
        "size": [1, 2, None, 1] * 10,
        "sold": [True, False, True, True] * 10,
        "w": [1, 2, 3, 4] * 10,
    }
)
FILE_FORMATS = ["csv", "tsv", "jsonl", "parquet", "orc", "avro", "hive", "arff"]


def write_frame(frame, file_format, path):
    """Write `frame` to `path`, and return the read options that the file needs."""
    frame = frame.astype({name: object for name in ("doc", "color") if name in frame})
    if file_format in ("csv", "tsv"):
        frame.to_csv(path, sep="," if file_format == "csv" else "\t", index=False)
    elif file_format == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif file_format in ("parquet", "orc"):
        getattr(frame, f"to_{file_format}")(path)
    elif file_format == "avro":
        avro_types = {"doc": "string", "color": "string", "size": "double", "sold": "boolean", "w": "long"}
        row_schema = {
            "type": "record",
            "name": "row",
            "fields": [{"name": name, "type": ["null", avro_types[name]]} for name in frame],
        }
        with open(path, "wb") as file:
            rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
            pytest.importorskip("fastavro").writer(file, row_schema, rows)
    elif file_format == "hive":
        frame.to_csv(path, sep="\1", index=False, header=False, na_rep="\\N")
        return {"names": list(frame), "header": "auto" if frame.shape[1] > 1 else "no"}
    else:
        attributes = "".join(f"@attribute {name} {'real' if name == 'w' else 'string'}\n" for name in frame)
        path.write_text(f"@relation r\n{attributes}@data\n" + frame.to_csv(index=False, header=False, na_rep="?"))
    return {}


def are_values_equal(actual, expected):
    if isinstance(actual, np.ndarray):
        return actual.tolist() == expected.tolist()
    return np.array_equal(actual, expected)


@pytest.mark.parametrize("file_format", FILE_FORMATS)
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["doc"], {"text": "doc"}),
        (["doc", "color"], {"text": "doc"}),
        (["doc", "w"], {"text": "doc", "weight": "w"}),
        (["color"], {"categories": ["color"]}),
        (["color", "size", "sold"], {"categories": ["color", "size", "sold"]}),
        (["color", "size", "w"], {"categories": ["size", "color"], "weight": "w"}),
        (["color", "w"], {"categories": "auto"}),
    ],
)
def test_every_format_gives_the_same_rows_as_the_data_frame(read_input, tmp_path, file_format, columns, options):
    schema, batch = read_data_frame(TABLE[columns], ReadOptions(**options))
    format_options = write_frame(TABLE[columns], file_format, tmp_path / "table")
    for split_options in {}, {"split_bytes": 200, "streamed": True}:
        table = read_input(tmp_path / "table", **split_options, **options, **format_options)
        assert table.schema.categorical_columns == schema.categorical_columns and (
            schema.categorical_columns or schema.text_column
        )
        assert len(table.values) == 40 and are_values_equal(table.values, batch.values)
        assert "weight" not in options or table.weights.tolist() == TABLE.w.tolist()


def test_equivalent_category_spellings_have_the_same_hash(read_input, write_file):
    groups = [["1", "1.0", " 1.00"], ["10", "10.0", "1e+01"], ["true", "True"], ["", "NULL", "-9.0"], ["01"], ["NA"]]
    lines = "".join(f"{field},0.5\n" for group in groups for field in group)
    hashes = read_input(write_file("c,x\n" + lines), categories="c", na="-9").values[:, 1]
    assert pd.factorize(hashes)[0].tolist() == [group_index for group_index, group in enumerate(groups) for _ in group]


@pytest.mark.parametrize("long_field", ['"two, or\n""\n\nmore lines"', "one, or 2, lines"])
def test_single_column_reads_empty_quotes_as_row_and_skips_empty_line(read_input, write_file, small_chunks, long_field):
    table = read_input(write_file("doc\n" + 'a 1,2\n""\n\n' * 20 + long_field + '\n""\n'), text="doc", split_bytes=50)
    assert table.passthrough_values["doc"] == ["a 1,2", ""] * 20 + [long_field.strip('"').replace('""', '"'), ""]


def test_text_table_without_header_includes_first_row(read_input, write_file):
    path = write_file("ann,apples\nbob,pears\n")
    assert read_input(path, text="x1").passthrough_values["x1"] == ["apples", "pears"]
    assert len(read_input(write_file("red,big\nblue,big\nred,big\nblue,big\n", "b.csv"), categories="auto").values) == 4
    with pytest.raises(UserError, match="--header yes"):
        read_input(path, text="doc", names="who,doc")


def test_title_before_text_table_is_skipped(read_input, write_file):
    assert read_input(write_file("Report,\n,\nwho,doc\nann,apples\nbob,doc\n"), text="doc").passthrough_values[
        "doc"
    ] == [
        "apples",
        "doc",
    ]


def test_error_for_unknown_text_column_lists_the_only_column(read_input, write_file):
    with pytest.raises(UserError, match=r"'txet'.*'text'"):
        read_input(write_file("text\nred apples, pears\nred apples 12\nblue cars 3\n"), text="txet")


def test_error_names_file_without_the_string_column(read_input, write_file):
    complete_path, incomplete_path = write_file("c,x\nred,0.5\n", "a.csv"), write_file("x\n1.5\n", "b.csv")
    for options in {"text": "c", "missing": "skip"}, {"categories": "c"}:
        with pytest.raises(UserError, match=r"b\.csv.* column 'c'"):
            read_input(complete_path, incomplete_path, **options)
    assert read_input(complete_path, incomplete_path, categories="c", missing="mean").passthrough_values["c"] == [
        "red",
        None,
    ]


def test_partition_key_can_be_categorical(read_input, write_file, tmp_path):
    for key in "ab":
        write_file("x\n0.5\n", f"parts/c={key}/part.csv")
    unpartitioned_result = read_input(write_file("x,c\n0.5,a\n0.5,b\n"), categories="c")
    assert are_values_equal(read_input(tmp_path / "parts", categories="c").values, unpartitioned_result.values)
    with pytest.raises(UserError, match="partition key"):
        read_input(tmp_path / "parts", categories="c", columns="c")


@pytest.mark.parametrize("options", [{"text": "b"}, {"categories": ["a", "b"]}])
@pytest.mark.parametrize("text", ["a,b\nxx,yy\nxx,yy,zz\nxx,yy\n", '{"a":"xx","b":"yy"}\n{"a"\n{"a":"xx","b":"yy"}\n'])
def test_bad_row_in_string_columns_is_rejected(write_file, text, options):
    batch = read_all_rows(
        infer_schema(find_local_files([write_file(text)]), ReadOptions(bad_rows=1, **options)), BadRowCollector(1)
    )
    assert is_rejected(batch.values).tolist() == [False, True, False]


@pytest.mark.parametrize("options", [{"text": "doc"}, {"categories": "doc"}])
def test_single_column_field_equal_to_header_is_a_row(read_input, write_file, small_chunks, options):
    fields = ["red apples", "doc", "green pears"] * 10
    assert (
        read_input(write_file("\n".join(["doc", *fields])), split_bytes=50, **options).passthrough_values["doc"]
        == fields
    )
