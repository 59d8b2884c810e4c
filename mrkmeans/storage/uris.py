"""URIs as Hadoop parses them: a scheme and a host, then unencoded text in which only glob characters are special."""

import glob
import itertools
import re
from collections.abc import Sequence

_GLOB_METACHARACTER = re.compile(r"[\\*?\[\]{}]")
_SCHEME_AND_HOST = re.compile(r"^[A-Za-z][\w+.-]*:(//[^/]*)?")


def is_uri(path: str) -> bool:
    """Return True if `path` is on a remote storage."""
    return "://" in path


def escape_glob(uri: str) -> str:
    return _GLOB_METACHARACTER.sub(r"\\\g<0>", uri)


def has_glob(uri: str) -> bool:
    return bool(_GLOB_METACHARACTER.search(uri))


def expand_braces(pattern: str) -> list[str]:
    """Return the globs that result from expanding each `{a,b}` in `pattern`, including nested ones."""
    masked_pattern = re.sub(r"\\.", "__", pattern)  # an escaped character is a literal
    if not (innermost := re.search(r"\{[^{}]*\}", masked_pattern)):
        return [pattern]
    start, stop = innermost.span()
    separators = [start, *(index for index in range(start, stop) if masked_pattern[index] == ","), stop - 1]
    alternatives = (
        pattern[:start] + pattern[left + 1 : right] + pattern[stop:] for left, right in itertools.pairwise(separators)
    )
    return list(
        dict.fromkeys(
            expanded_pattern for alternative in alternatives for expanded_pattern in expand_braces(alternative)
        )
    )


def to_fnmatch_pattern(name: str) -> str:
    """Convert one path component of a Hadoop glob without braces to `fnmatch` syntax."""
    return re.sub(r"\\(.)|\[\^", lambda match: glob.escape(match[1]) if match[1] else "[!", name)


def parse_glob_literal(name: str) -> str | None:
    """Return the only name that the glob component `name` can match, or None if it has a wildcard."""
    return None if re.search(r"[*?\[]", re.sub(r"\\.", "", name)) else re.sub(r"\\(.)", r"\1", name)


def get_file_system(uri: str) -> str:
    """Return the scheme and authority of `uri`, as in `hdfs://name:8020`."""
    match = _SCHEME_AND_HOST.match(uri)
    return match[0] if match else ""


def get_uri_path(uri: str) -> str:
    """Return `uri` without its scheme and authority, which Hadoop may add by default. An S3 bucket is retained."""
    return uri.partition("://")[2] if uri.startswith("s3") else _SCHEME_AND_HOST.sub("", uri)


def find_uri_index(uris: Sequence[str], qualified_uri: str) -> int | None:
    """Return the index in `uris` of `qualified_uri`, to which Hadoop has added any omitted host or port.

    The same path may exist in several buckets or nameservices, so the closest match is chosen.
    """
    scheme, authority, host = _parse_origin(qualified_uri)

    def score_match(index: int) -> tuple[bool, ...]:
        other_scheme, other_authority, other_host = _parse_origin(uris[index])
        return other_scheme == scheme, other_authority == authority, other_host == host, not other_authority

    path = get_uri_path(qualified_uri)
    candidates = (index for index, uri in enumerate(uris) if get_uri_path(uri) == path)
    return max(candidates, key=score_match, default=None)


def _parse_origin(uri: str) -> tuple[str, str, str]:
    """Return the scheme, the authority, and the authority without its port."""
    scheme, _, authority = get_file_system(uri).lower().partition(":")
    return scheme, authority[2:], re.sub(r":\d+$", "", authority[2:])
