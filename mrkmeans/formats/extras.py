"""The optional libraries that tasks need for some input formats. Each is an extra in setup.cfg."""

import importlib
import shlex
import socket
import sys
from types import ModuleType

from mrkmeans.formats.schema.parse_errors import UnreadableInputError

# The format that each library reads, keyed by the library's name, which is the same for pip and `import`.
EXTRAS = {"fastavro": "Avro", "pyorc": "ORC with timestamps outside the years 1678 to 2261"}


def import_extra(library: str) -> ModuleType:
    """Import `library`, a key of EXTRAS, or raise UnreadableInputError with the command that installs it."""
    try:
        return importlib.import_module(library)
    except ImportError:
        command = shlex.join([sys.executable, "-m", "pip", "install", library])
        message = (
            f"reading {EXTRAS[library]} requires {library}, which is not installed on {socket.gethostname()}. "
            f"Run: {command}. If that host is a cluster node, install {library} where the runtime is built instead."
        )
        raise UnreadableInputError(None, None, message) from None
