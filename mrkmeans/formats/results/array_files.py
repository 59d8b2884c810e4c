"""The .npy files of a model whose centers are too large for JSON.

model.json refers to each as {"file": name, "crc32": checksum}. The checksum detects a file from another fit.
"""

import io
import posixpath
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

# The fields of model.json that may refer to a file, and the number of values above which they do.
ARRAY_FIELDS = ("centers", "scaled_centers")
MAX_JSON_CENTER_VALUES = 2**20


def extract_array_files(fields: dict[str, Any], name_prefix: str) -> dict[str, bytes]:
    """Replace the large arrays in `fields` with references, and return their files' contents by name."""
    files = {}
    for name in ARRAY_FIELDS:
        if isinstance(array := fields[name], np.ndarray) and array.size > MAX_JSON_CENTER_VALUES:
            np.save(stream := io.BytesIO(), array)
            files[file_name := f"{name_prefix}{name}.npy"] = content = stream.getvalue()
            fields[name] = {"file": file_name, "crc32": zlib.crc32(content)}
    return files


def get_array_file_names(fields: dict[str, Any]) -> dict[str, str]:
    """Return the file name by field name. A file must be a sibling of the model file, so paths are rejected."""
    file_names = {name: fields[name]["file"] for name in ARRAY_FIELDS if isinstance(fields.get(name), dict)}
    if any(posixpath.basename(name) != name or not name.endswith(".npy") for name in file_names.values()):
        raise ValueError(f"`file` is not the name of a .npy file: {list(file_names.values())!r:.100}")
    return file_names


def load_array_files(fields: dict[str, Any], model_path: str, read_file: Callable[[str], bytes]) -> None:
    """Replace the references in `fields` with their arrays."""
    for name, file_name in get_array_file_names(fields).items():
        content = read_file(posixpath.join(posixpath.dirname(model_path), file_name))
        if zlib.crc32(content) != fields[name]["crc32"]:
            raise ValueError(f"{file_name} does not match its checksum")
        fields[name] = np.load(io.BytesIO(content), allow_pickle=False)
