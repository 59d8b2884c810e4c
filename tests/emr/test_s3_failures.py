"""S3 under a restrictive policy, and with truncated responses."""

import io
import uuid

import pytest
from botocore.exceptions import ClientError
from botocore.response import StreamingBody

from mrkmeans.errors import JobError, UserError
from mrkmeans.storage.s3 import S3Storage


def create_storage(aws, allowed_prefix):
    """Return a storage that may list only keys under `allowed_prefix`, as with IAM's `s3:prefix` condition."""
    import boto3

    def check_prefix(params, **_):
        if not params["Prefix"].startswith(allowed_prefix):
            raise ClientError({"Error": {"Code": "AccessDenied"}}, "ListObjectsV2")

    client = boto3.client("s3")
    client.meta.events.register("provide-client-params.s3.ListObjectsV2", check_prefix)
    return S3Storage(client)


@pytest.mark.parametrize("suffix", ["", "/", "/*.parquet"])
def test_directory_is_read_under_a_policy_for_only_its_prefix(aws, suffix):
    aws.s3.write(uri := f"s3://data/team/points/part-00000-{uuid.UUID(int=1)}.parquet", b"1")
    files = create_storage(aws, "team/points/").find_files([f"s3://data/team/points{suffix}"])
    assert [file.path for file in files] == [uri]


@pytest.mark.parametrize(
    "key",
    [
        f"t/day=1/part-00000-{uuid.UUID(int=1)}.c000.parquet",
        f"t/data/00000-0-{uuid.UUID(int=1)}-00001.parquet",
        f"t/2026/{uuid.UUID(int=1)}-0_0-28-26_20260101093000.parquet",
    ],
    ids=["delta", "iceberg", "hudi"],
)
def test_partition_is_rejected_if_its_table_cannot_be_listed(aws, key):
    aws.s3.write(f"s3://data/{key}", b"1")
    directory = key.rpartition("/")[0]
    with pytest.raises(UserError, match="permission to list s3://data/t/"):
        create_storage(aws, f"{directory}/").find_files([f"s3://data/{directory}"])


def test_truncated_response_is_retried_but_a_replaced_object_is_not_read(aws, monkeypatch):
    aws.s3.write("s3://data/in/a", content := b"line\n" * 100)
    storage, get_object, request_count = S3Storage(aws.s3.client), aws.s3.client.get_object, 0

    def truncate_every_other_body(**request):
        nonlocal request_count
        response, request_count = get_object(**request), request_count + 1
        return {**response, "Body": StreamingBody(io.BytesIO(b"li"), len(content))} if request_count % 2 else response

    monkeypatch.setattr(aws.s3.client, "get_object", truncate_every_other_body)
    (file,) = storage.find_files(["s3://data/in"])
    assert storage.open(file).read() == b"".join(storage.read_lines("s3://data/in", "a")) == content
    aws.s3.write(file.path, content[::-1])
    with pytest.raises(JobError, match="PreconditionFailed"):
        storage.open(file).read()
