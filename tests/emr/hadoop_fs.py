"""A mock `hadoop` for tasks, on moto's S3: `fs -put`, `fs -mkdir` and Ranges.java. It avoids boto3's slow import."""

import http.client
import os
import struct
import sys
import zipfile
from pathlib import Path
from urllib.parse import quote, urlsplit

# moto does not verify signatures, but treats an unsigned request as anonymous.
HEADERS = {"Authorization": "AWS4-HMAC-SHA256 Credential=fake/20200101/us-east-1/s3/aws4_request, Signature=fake"}


def send_request(method, uri, body=None, query=""):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(os.environ["AWS_ENDPOINT_URL"]).port)
    connection.request(method, "/" + quote(uri.removeprefix("s3://")) + query, body, HEADERS)
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(f"`{uri}': No such file or directory")
    return response.read()


def put_files(sources, destination):
    if destination.endswith("/") and os.environ.get("DIRECTORIES_MUST_EXIST"):
        bucket, _, key = destination.removeprefix("s3://").partition("/")
        if b"<Key>" not in send_request("GET", bucket, query=f"?prefix={quote(key)}"):
            sys.exit(f"put: `{destination}': No such file or directory")
    for source in sources:
        body = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        send_request("PUT", destination + Path(source).name if destination.endswith("/") else destination, body)


def serve_ranges(jar):
    assert "Ranges.class" in zipfile.ZipFile(jar).namelist()
    requests, responses = sys.stdin.buffer, sys.stdout.buffer
    responses.write(b"ranges\n")
    while responses.flush() or (header := requests.read(24)):
        _, start, byte_count, uri_length = struct.unpack(">qqii", header)
        data = send_request("GET", requests.read(uri_length).decode())[start : start + byte_count]
        responses.write(struct.pack(">?i", False, len(data)) + data)


def main(tool, command, *arguments):
    if tool == "jar":
        return serve_ranges(command)
    assert tool == "fs"
    paths = [argument for argument in arguments if argument not in ("-f", "-d", "-p")]
    if command == "-put":
        assert "-d" in arguments, "without -d, Hadoop copies each object twice"
        put_files(paths[:-1], paths[-1])
    elif command == "-mkdir":
        for path in paths:
            send_request("PUT", path.rstrip("/") + "/", b"")
    else:
        sys.exit(f"{command}: not implemented by the mock")


if __name__ == "__main__":
    main(*(argument for argument in sys.argv[1:] if not argument.startswith("-D")))
