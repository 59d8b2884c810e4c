import pytest

from mrkmeans.storage.uris import find_uri_index

URIS = [
    "gs://a/t.csv",
    "gs://b/t.csv",
    "hdfs://east/t.csv",
    "hdfs:///t.csv",
    "hdfs://West/t.csv",
    "hdfs://west:9000/t.csv",
    "abfs://one@store/t.csv",
    "abfs://two@store/t.csv",
    "s3://a/t.csv",
    "s3://b/t.csv",
]


@pytest.mark.parametrize(
    ("qualified_uri", "expected"),
    [
        *((uri, uri) for uri in URIS),
        ("hdfs://default:8020/t.csv", "hdfs:///t.csv"),
        ("hdfs://west:8020/t.csv", "hdfs://West/t.csv"),
        ("s3a://b/t.csv", "s3://b/t.csv"),
    ],
)
def test_distinguishes_same_path_on_different_file_systems(qualified_uri, expected):
    assert URIS[find_uri_index(URIS, qualified_uri)] == expected


@pytest.mark.parametrize("qualified_uri", ["", "hdfs://east/other.csv", "s3://c/t.csv"])
def test_returns_none_for_unknown_uri(qualified_uri):
    assert find_uri_index(URIS, qualified_uri) is None
