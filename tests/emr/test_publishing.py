"""Replacing a result on S3."""

import itertools
import json

import pytest

from mrkmeans.errors import JobError, UserError
from tests.publishing import create_result_files, create_size_only_manifest, publish_result

OUTPUT_URI = "s3://data/out"
MARKER_FILES = ("_SUCCESS", "labels/_SUCCESS")


class DriverKilledError(Exception):
    """Simulates a killed driver: no handler catches it, and every later request raises it again."""


@pytest.fixture
def publish_version(aws, tmp_path):
    """Return a function that publishes `version`, calling `before_request` before each request that modifies S3."""
    import boto3

    from mrkmeans.storage.s3 import S3Storage

    client, hooks = boto3.client("s3"), []
    for name in "PutObject", "CopyObject", "DeleteObjects":
        client.meta.events.register(
            f"provide-client-params.s3.{name}", lambda params, model, **_: hooks[-1](model.name, params)
        )

    def publish_version(version, before_request=lambda name, arguments: None):
        hooks.append(before_request)
        publish_result(S3Storage(client), OUTPUT_URI, version, "s3://data/jobs", tmp_path)

    return publish_version


def read_output_files(aws, directory=OUTPUT_URI):
    uris = {uri.removeprefix(f"{directory}/"): uri for uri in aws.s3.list_uris(f"{directory}/")}
    return {name: aws.s3.read(uri) for name, uri in uris.items() if name not in (".mrkmeans", *MARKER_FILES)}


def list_markers(aws):
    return {uri.removeprefix(f"{OUTPUT_URI}/") for uri in aws.s3.list_uris(f"{OUTPUT_URI}/")} & set(MARKER_FILES)


def filter_visible_files(files):
    return {name: content for name, content in files.items() if not name.startswith(".")}


def test_kill_at_any_request_preserves_complete_result_and_allows_retry(aws, publish_version):
    old_files, new_files = create_result_files("old"), create_result_files("new")
    publish_version("old")
    for request_limit in itertools.count():
        request_counter = itertools.count()

        def kill_at_limit(name, arguments, request_counter=request_counter, request_limit=request_limit):
            if next(request_counter) >= request_limit:
                raise DriverKilledError

        try:
            publish_version("new", kill_at_limit)
        except DriverKilledError:
            remaining_files = read_output_files(aws)
        else:
            break
        visible_files = filter_visible_files(remaining_files)
        assert visible_files == old_files or set(new_files.values()) <= set(remaining_files.values())
        if "model.json" in remaining_files or list_markers(aws):
            assert visible_files in (old_files, new_files)
        publish_version("old")
        assert read_output_files(aws) == create_result_files("old") and list_markers(aws) == set(MARKER_FILES)
    assert request_limit > 12 and read_output_files(aws) == create_result_files("new")


@pytest.mark.parametrize("denied_name", ["labels-1.csv", "model.json"])
def test_denied_copy_or_upload_preserves_old_result(aws, publish_version, denied_name):
    from botocore.exceptions import ClientError

    def deny_request(name, arguments):
        if arguments.get("Key", "").startswith("out/") and arguments["Key"].endswith(denied_name):
            raise ClientError({"Error": {"Code": "AccessDenied"}}, name)

    publish_version("old")
    with pytest.raises(JobError, match="AccessDenied"):
        publish_version("new", deny_request)
    assert read_output_files(aws) == create_result_files("old")


@pytest.mark.parametrize("name", ["centers.csv", "labels/labels-1.csv"])
def test_rejects_output_file_modified_with_same_size(aws, publish_version, name):
    publish_version("old")
    aws.s3.write(f"{OUTPUT_URI}/{name}", modified_content := create_result_files("old")[name].upper())
    with pytest.raises(UserError, match=name):
        publish_version("new")
    assert read_output_files(aws) == {**create_result_files("old"), name: modified_content}


def test_replaces_result_with_size_only_manifest(aws, publish_version):
    for name, content in {
        **create_result_files("old"),
        ".mrkmeans": json.dumps(create_size_only_manifest("old")),
    }.items():
        aws.s3.write(f"{OUTPUT_URI}/{name}", content)
    publish_version("new")
    assert read_output_files(aws) == create_result_files("new")
