"""Dataclass fields that declare an option for the command line, the estimator and the jobs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class OptionDeclaration:
    """The command-line form of a dataclass field."""

    flag: str
    help: str
    parse: Callable[[str], Any]
    choices: Sequence[str] | None
    metavar: str | None


def declare_option(
    default: Any,
    flag: str,
    help: str,
    *,
    parse: Callable[[str], Any] = str,
    choices: Sequence[str] | None = None,
    metavar: str | None = None,
) -> Any:
    """Return a dataclass field that is also a command-line option. `default=False` makes it a boolean flag."""
    return dataclasses.field(
        default=default, metadata={"declaration": OptionDeclaration(flag, help, parse, choices, metavar)}
    )


def get_option_declarations(options: Any) -> dict[str, OptionDeclaration]:
    """Return the declarations of the dataclass or instance `options`, by field name."""
    return {field.name: field.metadata["declaration"] for field in dataclasses.fields(options) if field.metadata}
