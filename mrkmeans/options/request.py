"""The arguments of a command that reads a table, independent of argparse."""

import dataclasses
import difflib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mrkmeans.errors import UserError
from mrkmeans.options.commands import OPTION_DECLARATIONS, CommandOptions, get_default_options, get_keyword


@dataclasses.dataclass(frozen=True)
class Request:
    inputs: Sequence[str]
    output_directory: str  # empty for a sweep that saves no files
    options: Mapping[str, Any]  # by field name. An omitted option has its default.
    explicit_options: Collection[str]  # names that the user specified, even with the default value
    start_time: float = dataclasses.field(default_factory=time.monotonic)
    chosen_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those that depended on the table

    @classmethod
    def from_keywords(cls, command: str, inputs: Any, output_directory: Any, keywords: Mapping[str, Any]) -> Request:
        """Build the request of `command`. `keywords` has options by the names of their flags; None means omitted."""
        defaults, keywords = get_default_options(command), dict(keywords)
        if spark_master := keywords.pop("spark_master", None):
            keywords["runner_options"] = {**(keywords.get("runner_options") or {}), "spark_master": spark_master}
        names = {get_keyword(OPTION_DECLARATIONS[name]): name for name in defaults} | {
            "runner_options": "runner_options"
        }
        for keyword in keywords.keys() - names.keys():
            hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(keyword, names, 1))
            raise UserError(f"{keyword} is not an option of {command}.{hint}")
        options = {
            names[keyword]: _parse_value(names[keyword], value)
            for keyword, value in keywords.items()
            if value is not None
        }
        paths = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
        if not paths or not all(isinstance(path, (str, os.PathLike)) for path in (*paths, output_directory)):
            raise UserError("inputs and output_directory must be paths or URIs. For rows in memory, use KMeans.")
        if not output_directory and command != "sweep":
            raise UserError("the output directory (-o) must not be empty.")
        request = cls(list(map(os.fspath, paths)), os.fspath(output_directory), defaults | options, set(options))
        request.command_options.check_command_options()
        return request

    @property
    def command_options(self) -> CommandOptions:
        return collect_options(CommandOptions, self.options)

    def with_options(self, overrides: Mapping[str, Any]) -> Request:
        return dataclasses.replace(self, options={**self.options, **overrides})


def _parse_value(name: str, value: Any) -> Any:
    """Return `value`, parsed as on the command line if it is a string or a path."""
    if name not in OPTION_DECLARATIONS or not isinstance(value, (str, os.PathLike)):
        return value
    try:
        return OPTION_DECLARATIONS[name].parse(os.fspath(value))
    except ValueError:
        raise UserError(f"{OPTION_DECLARATIONS[name].flag} has the invalid value {value!r}.") from None


def collect_options[T](options_class: type[T], options: Mapping[str, Any]) -> T:
    """Return an instance of `options_class` built from the entries of `options` that name its fields."""
    names = [field.name for field in dataclasses.fields(options_class)]  # type: ignore[arg-type]
    return options_class(**{name: options[name] for name in names if name in options})
