"""Storage on S3, through the boto3 client that mrjob configures.

`pyarrow.fs` cannot replace it: its listings have no ETags, which are needed to detect a modified output file.
"""

import base64
import contextlib
import fnmatch
import io
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from boto3.exceptions import Boto3Error
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    NoCredentialsError,
    ParamValidationError,
    PartialCredentialsError,
    ProfileNotFound,
    ReadTimeoutError,
    ResponseStreamingError,
)

from mrkmeans.errors import JobError, UserError
from mrkmeans.storage.base import ModificationTimes, Storage, select_input_paths
from mrkmeans.storage.files import InputFile, RangeReader
from mrkmeans.storage.table_formats.base import ACCESS_DENIED, MAX_PROBED_PARTITIONS, group_by_partition_keys

# The size of one ranged read.
READ_REQUEST_BYTES = 2**20
# The size of one ranged read when an entire object is read.
DOWNLOAD_REQUEST_BYTES = 2**24
READ_ATTEMPTS = 4
# S3's limit on the keys in one delete request.
MAX_DELETE_KEYS = 1000
# boto3's pool has ten connections.
COPY_THREADS = 10
# Key suffixes of the empty objects with which Hadoop's two S3 clients represent a directory.
DIRECTORY_MARKERS = ("/", "_$folder$")
AWS_ERRORS = (BotoCoreError, ClientError, Boto3Error)


def get_aws_error_code(error: Exception) -> str | None:
    return error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else None


@contextlib.contextmanager
def translate_aws_errors(uri: str = "AWS") -> Iterator[None]:
    """Translate boto3's errors. One that may be transient becomes a JobError, so that finished stages are kept."""
    try:
        yield
    except NoCredentialsError:
        raise UserError(
            "No AWS credentials were found. Run `aws configure`, or set AWS_PROFILE, or set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        ) from None
    except (PartialCredentialsError, ProfileNotFound) as error:
        raise UserError(f"{error}. Check your AWS credentials.") from None
    except AWS_ERRORS as error:
        is_invalid_bucket = isinstance(error, ParamValidationError) and "bucket name" in str(error)
        if is_invalid_bucket or get_aws_error_code(error) == "NoSuchBucket":
            raise UserError(f"{uri}: no such bucket. Check the name, or create it with `aws s3 mb`.") from None
        raise JobError(f"{uri}: {error}") from None


class S3Storage(Storage):
    def __init__(self, client: Any) -> None:
        self._client = client

    def search_files(self, pattern: str) -> list[InputFile] | None:
        pattern = pattern.rstrip("/")
        prefix = re.split(r"[*?\[]", pattern)[0]
        # As a directory first: a policy may allow listing only the prefix that ends with the slash.
        listing = (self._list_files(f"{prefix}/") if prefix == pattern else None) or self._list_files(prefix)
        pattern_parts = pattern.split("/")

        def is_match(file: InputFile) -> bool:
            path_parts = file.path.split("/")
            return len(path_parts) >= len(pattern_parts) and all(
                map(fnmatch.fnmatchcase, path_parts, pattern_parts, strict=False)
            )

        files = {file.path: file for file in self._filter_descendants(pattern, listing) or filter(is_match, listing)}
        if not files:
            return None
        return [files[path] for path in select_input_paths(pattern, files, (file.path for file in listing))]

    def find_subdirectories(self, directories: Collection[str], names: Sequence[str]) -> set[tuple[str, str]]:
        def probe_subdirectory(candidate: tuple[str, str]) -> str | None:
            bucket, key = _parse_s3_uri("/".join(candidate)).values()
            with translate_aws_errors(candidate[0]):
                try:
                    listing = self._client.list_objects_v2(Bucket=bucket, Prefix=f"{key}/", MaxKeys=1)
                    return candidate[1] if "Contents" in listing else None
                except ClientError as error:
                    # A policy may allow listing only the input's prefix.
                    if get_aws_error_code(error) == "AccessDenied":
                        return ACCESS_DENIED
                    raise

        candidates = []
        for template, group in group_by_partition_keys(directories).items():
            candidate_names = names
            if len(group) > MAX_PROBED_PARTITIONS:
                keys = "\n".join(file.path for file in self._list_objects(template[: template.index("=") + 1]))
                candidate_names = [name for name in names if f"/{name}/" in keys]
            candidates += [(directory, name) for directory in group for name in candidate_names]
        with ThreadPoolExecutor(COPY_THREADS) as pool:
            return {
                (candidate[0], name)
                for candidate, name in zip(candidates, pool.map(probe_subdirectory, candidates))
                if name is not None
            }

    def open(self, file: InputFile) -> BinaryIO:
        return io.BufferedReader(_ObjectReader(self._client, file), READ_REQUEST_BYTES)

    def read_lines(self, directory: str, pattern: str) -> Iterator[bytes]:
        for file in self._list_matching_files(directory, pattern):
            with io.BufferedReader(_ObjectReader(self._client, file), DOWNLOAD_REQUEST_BYTES) as stream:
                yield from stream

    def list_directory(self, directory: str) -> dict[str, str]:
        files = self._list_files(f"{directory}/")
        return {_get_relative_key(directory, file).split("/")[0]: f"{file.size}@{file.fingerprint}" for file in files}

    def list_modification_times(self, parent: str, name_pattern: re.Pattern[str]) -> ModificationTimes:
        """Yield the times of the matching directories, including empty ones, which have only a marker object."""
        times_by_directory: dict[str, dict[str, float]] = {}
        for path, item in self._list_object_metadata(f"{parent}/").items():
            name, *subpath = path[len(parent) + 1 :].replace(DIRECTORY_MARKERS[1], "/").split("/")
            if name_pattern.fullmatch(name):
                times, entry = times_by_directory.setdefault(name, {}), subpath[0] if subpath else name
                times[entry] = max(times.get(entry, 0), item["LastModified"].timestamp())
        yield from sorted(times_by_directory.items())

    def put_files(self, files: Mapping[str, Path], directory: str) -> None:
        for name, path in files.items():
            with translate_aws_errors(f"{directory}/{name}"):
                self._client.upload_file(str(path), **_parse_s3_uri(f"{directory}/{name}"))

    def put_verified(self, path: Path, uri: str, sha256: str) -> None:
        """Upload `path`, unless the checksum that S3 verified for `uri` equals the hex digest `sha256`."""
        checksum = base64.b64encode(bytes.fromhex(sha256)).decode()
        with translate_aws_errors(uri):
            if self._list_objects(uri):
                metadata = self._client.head_object(**_parse_s3_uri(uri), ChecksumMode="ENABLED")
                if metadata.get("ChecksumSHA256") == checksum:
                    return
            with path.open("rb") as file:
                self._client.put_object(
                    **_parse_s3_uri(uri), Body=file, ChecksumAlgorithm="SHA256", ChecksumSHA256=checksum
                )

    def get_matching_files(self, directory: str, pattern: str, scratch_directory: Path) -> list[Path]:
        download_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
        for file in self._list_matching_files(directory, pattern):
            with translate_aws_errors(file.path):
                self._client.download_file(
                    Filename=str(download_directory / _get_file_name(file)), **_parse_s3_uri(file.path)
                )
        return sorted(download_directory.iterdir())

    def get_files(self, paths: Sequence[str], scratch_directory: Path) -> list[Path]:
        def download_file(path: str) -> Path:
            local_path = Path(tempfile.mkdtemp(dir=scratch_directory), "object")
            with translate_aws_errors(path):
                self._client.download_file(Filename=str(local_path), **_parse_s3_uri(path))
            return local_path

        with ThreadPoolExecutor(COPY_THREADS) as pool:
            return list(pool.map(download_file, paths))

    def move(self, directory: str, patterns: Sequence[str], destination: str) -> None:
        """Copy the matches, since S3 has no rename. The originals are removed later, with the other work files."""

        def copy_file(file: InputFile) -> None:
            self._client.copy(
                _parse_s3_uri(file.path), **_parse_s3_uri(f"{destination}/{_get_relative_key(directory, file)}")
            )

        files = self._list_files(f"{directory}/")
        with translate_aws_errors(destination), ThreadPoolExecutor(COPY_THREADS) as pool:
            for pattern in patterns:
                matches = [
                    file
                    for file in files
                    if fnmatch.fnmatchcase(_get_relative_key(directory, file).split("/")[0], pattern)
                ]
                if not matches:
                    raise JobError(f"{directory}/{pattern} no longer exists.")
                list(pool.map(copy_file, matches))

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            objects = self._list_objects(path)
            objects = [
                *self._filter_descendants(path, objects),
                *(file for file in objects if file.path == path + DIRECTORY_MARKERS[1]),
            ]
            keys = [{"Key": _parse_s3_uri(file.path)["Key"]} for file in objects]
            for start in range(0, len(keys), MAX_DELETE_KEYS):
                batch = {"Objects": keys[start : start + MAX_DELETE_KEYS]}
                with translate_aws_errors(path):
                    response = self._client.delete_objects(Bucket=_parse_s3_uri(path)["Bucket"], Delete=batch)
                if errors := response.get("Errors"):
                    raise JobError(f"{path}: could not remove {errors[0]['Key']}: {errors[0].get('Message')}")

    def _list_matching_files(self, directory: str, pattern: str) -> list[InputFile]:
        files = self._list_files(f"{directory}/{pattern.partition('*')[0]}")
        return [file for file in files if fnmatch.fnmatchcase(_get_relative_key(directory, file), pattern)]

    @staticmethod
    def _filter_descendants(path: str, files: list[InputFile]) -> list[InputFile]:
        return [file for file in files if f"{file.path}/".startswith(f"{path}/")]

    def _list_files(self, prefix: str) -> list[InputFile]:
        return [file for file in self._list_objects(prefix) if not file.path.endswith(DIRECTORY_MARKERS)]

    def _list_objects(self, prefix: str) -> list[InputFile]:
        return [
            InputFile(path, item["Size"], item["ETag"]) for path, item in self._list_object_metadata(prefix).items()
        ]

    def _list_object_metadata(self, prefix: str) -> dict[str, Any]:
        """Return the listing entry of each object under `prefix`, by URI."""
        bucket, key = _parse_s3_uri(prefix).values()
        with translate_aws_errors(prefix.rstrip("/")):
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
            return {f"s3://{bucket}/{item['Key']}": item for page in pages for item in page.get("Contents", ())}


class _ObjectReader(RangeReader):
    def __init__(self, client: Any, file: InputFile) -> None:
        super().__init__(file.size)
        self._client, self._file = client, file

    def read_range(self, start: int, stop: int) -> bytes:
        """Read a range, retrying if the response body fails. The ETag pins all reads to one object version."""
        request = {
            **_parse_s3_uri(self._file.path),
            "Range": f"bytes={start}-{stop - 1}",
            "IfMatch": self._file.fingerprint,
        }
        with translate_aws_errors(self._file.path):
            for _ in range(READ_ATTEMPTS - 1):
                with contextlib.suppress(IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                    return self._client.get_object(**request)["Body"].read()
            return self._client.get_object(**request)["Body"].read()


def _parse_s3_uri(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _get_relative_key(directory: str, file: InputFile) -> str:
    return file.path[len(directory) + 1 :]


def _get_file_name(file: InputFile) -> str:
    return file.path.rpartition("/")[2]
