"""The manifest of an output directory: which entries mrkmeans wrote, and may therefore replace.

`command` is the subcommand that wrote the result. `files` has the accepted fingerprints of each entry, and `parts` the
fingerprints of the part files. If `parts` is empty, part files are matched against `patterns`. A remote manifest also
has the lease record of an unfinished run.
"""

import contextlib
import dataclasses
import fnmatch
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mrkmeans.errors import OutputError, UserError
from mrkmeans.storage.base import COPYING_SUFFIX, MANIFEST_FILE, OUTPUT_MARKERS, Storage

# Created by file managers and notebooks when a directory is only viewed.
IGNORED_FILE_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints")
# The fingerprint of a subdirectory of parts. The parts' own fingerprints are listed under "parts".
WILDCARD_FINGERPRINT = "*"
# The names of the label files that tasks write.
LABEL_PART_PATTERNS = ("labels-*",)
# The empty marker file that tells Hadoop's tools that a directory is complete.
SUCCESS_FILE = "_SUCCESS"


@dataclasses.dataclass
class Manifest:
    output_directory: str
    storage: Storage
    work_directory: Path
    command: str
    fields: dict[str, Any] = dataclasses.field(default_factory=lambda: {"files": {}, "patterns": LABEL_PART_PATTERNS})

    def load(self) -> dict[str, str]:
        """Read `fields` from the output directory, and return its listing. A corrupt manifest is ignored."""
        listing = self.storage.list_directory(self.output_directory)
        if names := sorted(listing.keys() & {MANIFEST_FILE, MANIFEST_FILE + COPYING_SUFFIX}):
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                stored_fields = json.loads(b"".join(self.storage.read_lines(self.output_directory, names[0])))
                files = {name: [*map(str, fingerprints)] for name, fingerprints in stored_fields["files"].items()}
                parts = dict(stored_fields.get("parts") or {})
                patterns = [*map(str, stored_fields.get("patterns", LABEL_PART_PATTERNS))]
                self.fields = {**stored_fields, "files": files, "parts": parts, "patterns": patterns}
        return listing

    def save(self, **changes: Any) -> None:
        fields = {**self.fields, "command": self.command, **changes}
        path = self.work_directory / MANIFEST_FILE
        path.write_text(json.dumps(fields))
        self.storage.put_files({MANIFEST_FILE: path}, self.output_directory)
        self.fields = fields

    def add_pending_result(self, fingerprints: Mapping[str, str], patterns: Iterable[str]) -> None:
        """Record a new result in addition to the previous one, so that both are recognized after a kill."""
        files = self.fields["files"]
        files = files | {name: [*files.get(name, ()), fingerprint] for name, fingerprint in fingerprints.items()}
        self.save(files=files, parts=None, patterns=sorted({*LABEL_PART_PATTERNS, *patterns, *self.fields["patterns"]}))

    def check_replaceable(self, listing: Mapping[str, str]) -> list[str]:
        """Return the previous result's names. Raise UserError for any other entry, or another command's result."""
        directory = self.output_directory
        names = [name for name in listing if name not in (*OUTPUT_MARKERS, *IGNORED_FILE_NAMES)]
        unknown_names = [name for name in names if not self._has_entry(name, listing[name])]
        for subdirectory in () if unknown_names else self.select_subdirectories(names):
            parts = self.storage.list_directory(f"{directory}/{subdirectory}")
            unknown_names += [f"{subdirectory}/{name}" for name in parts if not self._has_part(name, parts[name])]
        if unknown_names:
            raise OutputError(
                f"{directory} contains {min(unknown_names)!r}, which mrkmeans did not write or which was "
                "modified later. Nothing was modified. Set -o to a new or empty directory, or move that entry."
            )
        if names and (command := self.fields.get("command", self.command)) != self.command:
            raise UserError(f"{directory} contains the result of `mrkmeans {command}`. Set -o to another directory.")
        return names

    def select_subdirectories(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if WILDCARD_FINGERPRINT in self.fields["files"].get(name, ())]

    def _has_entry(self, name: str, fingerprint: str) -> bool:
        files = self.fields["files"]
        if name.endswith(COPYING_SUFFIX):
            return name.removesuffix(COPYING_SUFFIX) in files
        # Only the size of a remote file is recorded during a replacement, and by version 0.1.0.
        return bool({WILDCARD_FINGERPRINT, fingerprint, fingerprint.partition("@")[0]} & set(files.get(name, ())))

    def _has_part(self, name: str, fingerprint: str) -> bool:
        if parts := self.fields.get("parts"):  # every subdirectory has its own empty SUCCESS_FILE
            return parts.get(name) == fingerprint or (name == SUCCESS_FILE and fingerprint.startswith("0@"))
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in (f"{SUCCESS_FILE}*", *self.fields["patterns"]))
