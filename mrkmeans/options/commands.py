"""The options of each command that reads a table. The argument parser and the Python functions share this list."""

import dataclasses
import math
from collections.abc import Sequence

from mrkmeans.errors import UserError
from mrkmeans.options.declaration import OptionDeclaration, declare_option, get_option_declarations
from mrkmeans.options.fit import FitOptions, check_choices, check_number
from mrkmeans.options.read import ReadOptions, parse_names
from mrkmeans.options.run import RunOptions

# The minimum effect size of drift, as Cohen's h: from 50% to 60%, from 10% to 17%, or from 0 to 1%.
DEFAULT_DRIFT_THRESHOLD = 0.2


@dataclasses.dataclass(eq=False, repr=False)
class CommandOptions:
    """The options that are not parameters of the estimator."""

    labels: str = declare_option(
        "csv",
        "--labels",
        "the labels' format; with none, all the other files are still saved",
        choices=("csv", "parquet", "none"),
    )
    no_labels_header: bool = declare_option(False, "--no-labels-header", "write CSV labels without column names")
    show: Sequence[str] | None = declare_option(
        None,
        "--show",
        "passthrough columns, such as names or ids, to show in the report's example rows",
        parse=parse_names,
        metavar="A,B",
    )
    no_examples: bool = declare_option(False, "--no-examples", "put no rows or documents in the report")
    profile: Sequence[str] | None = declare_option(
        None,
        "--profile",
        "outcome columns to summarize for each cluster, without clustering them",
        parse=parse_names,
        metavar="A,B",
    )
    top_n: int = declare_option(
        1, "--top-n", "write the N nearest clusters: cluster_2, distance_2 and so on", parse=int, metavar="N"
    )
    drift_threshold: float = declare_option(
        DEFAULT_DRIFT_THRESHOLD,
        "--drift-threshold",
        "the minimum effect size that counts as drift, as Cohen's h",
        parse=float,
        metavar="X",
    )
    drift_ignore: Sequence[str] | None = declare_option(
        None, "--drift-ignore", "columns not to compare for drift", parse=parse_names, metavar="A,B"
    )
    decay: float = declare_option(1.0, "--decay", "multiply the old rows' weights by F", parse=float, metavar="F")
    dry_run: bool = declare_option(False, "--dry-run", "print what would be launched, and stop")

    def check_command_options(self) -> None:
        check_choices(self)
        check_number(self, "top_n", 1, is_integer=True)
        check_number(self, "drift_threshold", 0, round(math.pi, 2))
        check_number(self, "decay", 0, 1)
        if self.labels != "csv" and self.no_labels_header:
            raise UserError(f"--no-labels-header has no effect with --labels {self.labels}. Omit it")
        if self.labels == "none" and self.top_n > 1:
            raise UserError("--top-n has no effect with --labels none. Omit one of them")
        if self.show and self.no_examples:
            raise UserError("--show has no effect with --no-examples. Omit one of them")


OPTION_CLASSES = (FitOptions, ReadOptions, RunOptions, CommandOptions)
OPTION_DECLARATIONS = {
    name: declaration
    for options_class in OPTION_CLASSES
    for name, declaration in get_option_declarations(options_class).items()
}
_DEFAULT_VALUES = {
    field.name: field.default for options_class in OPTION_CLASSES for field in dataclasses.fields(options_class)
}

_FIT_OPTIONS, _READ_OPTIONS = (
    tuple(get_option_declarations(options_class)) for options_class in (FitOptions, ReadOptions)
)
_RUN_OPTIONS = (*get_option_declarations(RunOptions), "dry_run")
_LABEL_OPTIONS = ("labels", "no_labels_header")
# The options for labeling new rows with a model, which determines the columns.
_MODEL_INPUT_OPTIONS = (
    *(name for name in _READ_OPTIONS if name not in ("columns", "weight")),
    *_RUN_OPTIONS,
    *_LABEL_OPTIONS,
    "drift_threshold",
    "drift_ignore",
)
UPDATE_FIT_OPTIONS = ("tol", "max_rounds", "max_time", "sample_rows")
_SWEEP_FIT_OPTIONS = (
    "init",
    "random_state",
    "plain",
    *UPDATE_FIT_OPTIONS,
    "scale",
    "metric",
    "log",
    "frontier_rows",
    "preprocess",
    "clip",
)
COMMAND_OPTION_NAMES = {
    "fit": (*_FIT_OPTIONS, *_READ_OPTIONS, *_RUN_OPTIONS, *_LABEL_OPTIONS, "show", "no_examples", "profile"),
    "predict": (*_MODEL_INPUT_OPTIONS, "probes", "top_n"),
    "update": ("decay", *_MODEL_INPUT_OPTIONS, "weight", *UPDATE_FIT_OPTIONS),
    "sweep": (*_SWEEP_FIT_OPTIONS, *_READ_OPTIONS, *_RUN_OPTIONS),
    "pack": (*(name for name in _READ_OPTIONS if name not in ("dates", "reference_date")), *_RUN_OPTIONS),
    "prepare": (*_FIT_OPTIONS, *_READ_OPTIONS),
}
# The options that default to the model's values.
INHERITED_OPTION_NAMES = {"predict": ("missing",), "update": ("missing", "weight")}


def get_default_options(command: str) -> dict[str, object]:
    """Return the default of each option of `command`, by field name. It is None for an inherited option."""
    inherited_names = INHERITED_OPTION_NAMES.get(command, ())
    return {name: None if name in inherited_names else _DEFAULT_VALUES[name] for name in COMMAND_OPTION_NAMES[command]}


def get_keyword(declaration: OptionDeclaration) -> str:
    """Return the option's name in the Python functions, which is that of its flag."""
    return {"-r": "runner", "--lambda": "lambda_"}.get(declaration.flag, declaration.flag.lstrip("-").replace("-", "_"))
