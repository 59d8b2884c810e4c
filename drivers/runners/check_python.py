"""Run a job script on the --python-bin interpreter, after checking that its version is 3.15 or later.

The syntax here must be valid in every Python version. cluster.py recognizes the message by its prefix.
"""

import runpy
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 15):  # noqa: UP036
        version = sys.version.split()[0]
        sys.exit(
            "mrkmeans: --python-bin runs Python " + version + " on the nodes, but tasks need 3.15 or later. "
            "Omit --python-bin (and python_bin in mrjob.conf) to ship a runtime."
        )
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
