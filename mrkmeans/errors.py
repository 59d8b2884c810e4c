"""Exceptions that are reported as a message instead of a traceback."""

import errno

RESUME_HINT = "The same command resumes from the last finished stage."


class UserError(ValueError):
    """Invalid input or options. The message names the cause and the remedy, and the exit status is 2."""


class OutputError(UserError):
    """The output directory contains files that must not be replaced. Checkpoints are retained for a retry."""


class JobError(RuntimeError):
    """A job or its cluster failed. Checkpoints are retained, and the exit status is 1."""


class BusyError(RuntimeError):
    """Another run has the lease on the output directory. The directory is unchanged, and the exit status is 4."""


def create_io_error(error: OSError, output_path: object) -> UserError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return UserError(
            f"the disk is full under {output_path}. Free disk space, or choose another directory. {RESUME_HINT}"
        )
    return UserError(f"{error.filename or output_path}: {error.strerror or error}.")
