"""Input errors as serializable values that a task can send to the driver.

A task does not know how many lines precede its input split. It reports a line index within its batch, and the driver
adds the number of preceding lines and formats the message.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mrkmeans.record import Record

# The maximum stored length of a bad row's text: enough to identify the row. The driver holds all of them in memory.
MAX_REJECTED_TEXT_LENGTH = 500


@dataclass(frozen=True)
class ParseError(Record):
    line_in_batch: int | None  # 0-based; None if the error concerns the entire file
    column: str | None
    message: str  # the cause and the remedy
    is_bad_row: bool = False  # --bad-rows would skip the row

    def shift_line(self, line_count: int) -> ParseError:
        """Return a copy with `line_in_batch` increased by `line_count`."""
        return self if self.line_in_batch is None else replace(self, line_in_batch=line_count + self.line_in_batch)


@dataclass(frozen=True)
class RejectedRow(Record):
    """A row that --bad-rows skips."""

    parse_error: ParseError
    text: str
    segment_key: tuple[int, int] = (0, 0)  # the source index and start offset of the row's segment

    def shift_line(self, line_count: int) -> RejectedRow:
        return replace(self, parse_error=self.parse_error.shift_line(line_count))


class UnreadableInputError(Exception):
    """Raised by a reader. Its `parse_error` is stored in the batch."""

    def __init__(self, line_in_batch: int | None, column: str | None, message: str) -> None:
        super().__init__(message)
        self.parse_error = ParseError(line_in_batch, column, message)

    def shift_line(self, line_count: int) -> UnreadableInputError:
        """Return a copy with the line of `parse_error` increased by `line_count`."""
        error = UnreadableInputError(None, None, self.parse_error.message)
        error.parse_error = self.parse_error.shift_line(line_count)
        return error

    def mark_bad_row(self) -> UnreadableInputError:
        """Mark the error as one that --bad-rows would skip, and return it."""
        self.parse_error = replace(self.parse_error, is_bad_row=True)
        return self


def format_parse_error(parse_error: ParseError, path: str, line_offset: int = 0, uses_line_numbers: bool = True) -> str:
    """Format an error with its location: a 1-based line number with `uses_line_numbers`, else a 0-based row index."""
    location = [path]
    if parse_error.line_in_batch is not None:
        line = line_offset + parse_error.line_in_batch
        location.append(f"line {line + 1}" if uses_line_numbers else f"row {line} (from 0)")
    if parse_error.column is not None:
        location.append(f"column {format_value(parse_error.column)}")
    return f"{', '.join(location)}: {parse_error.message}"


def format_value(text: str) -> str:
    """Return input text truncated and escaped for use in a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_list(items: Iterable[str], max_items: int = 12) -> str:
    item_list = list(items)
    return ", ".join(item_list[:max_items]) + (
        f" and {len(item_list) - max_items:,} more" if len(item_list) > max_items else ""
    )


def make_file_changed_error() -> UnreadableInputError:
    return UnreadableInputError(None, None, "the file changed while it was being read. Run again.")


def make_corrupt_file_error(error: BaseException) -> UnreadableInputError:
    cause = re.sub(r"<[\w.]+ object at 0x\w+>", "the data", str(error).partition("\n")[0])
    return UnreadableInputError(
        None, None, f"the file is corrupt or cannot be read ({cause}). Copy or export it again."
    )
