"""The argument parser, built from the option declarations, and its help text."""

import argparse
import shutil
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import mrkmeans
from mrkmeans.core.methods.registry import METHODS
from mrkmeans.drivers.runners.mrjob_internals import parse_runner_arguments
from mrkmeans.drivers.runners.option_validation import check_runner_flags
from mrkmeans.drivers.runners.runtime import ARCHITECTURES, get_default_platform
from mrkmeans.errors import UserError
from mrkmeans.formats.export import DEFAULT_TABLE, EXPORT_FORMATS, SQL_DIALECTS
from mrkmeans.options.commands import (
    COMMAND_OPTION_NAMES,
    INHERITED_OPTION_NAMES,
    OPTION_DECLARATIONS,
    get_default_options,
    get_keyword,
)
from mrkmeans.options.fit import K_RANGE_PATTERN
from mrkmeans.options.read import parse_names

HELP_WIDTH = 80
# Help sections in display order. An argument that is not listed here goes in DEFAULT_OPTION_GROUP, which is last.
OPTION_GROUPS = {
    "basic options": (
        "INPUT MODEL DIR -o -k --preprocess --profile --scale --missing --columns --keep --fail-on-drift "
        "--decay --top-n --format --dialect --table --remove --older-than"
    ),
    "features": "--categories --text --dates --log --weight --metric",
    "drift": "--drift-threshold --drift-ignore",
    "report and labels": "--show --no-examples --labels --no-labels-header",
    "algorithm": "--method --outliers --init --seed --clip --k0 --max-k --lambda --gamma --fuzziness --t1 --t2",
    "size limits": "--min-size --max-size --balanced --fixed-centers",
    "density-based methods": "--eps --min-rows --bandwidth",
    "time and memory": "--max-time --max-rounds --tol --probes --plain --sample-rows --frontier-rows --cell-rows",
    "input parsing": (
        "--delimiter --decimal --thousands --encoding --header --skip-rows --last-row --quote --bad-rows --escape "
        "--na --names --reference-date"
    ),
    "execution": "-r --splits --runtime --dry-run",
}
DEFAULT_OPTION_GROUP = "general"
# The sections that --help shows. --help-all shows every section.
SHORT_HELP_GROUPS = ("basic options", "features", "drift", DEFAULT_OPTION_GROUP)
MRJOB_HELP_EPILOG = (
    "mrjob's runner options apply too, such as -c mrjob.conf, -D NAME=VALUE, --num-cores, --python-bin and "
    "--cluster-id. An option that has no effect on the selected runner is rejected."
)
# Each command's examples, as {description: arguments}. The top-level help shows the first example of each command in
# QUICK_START_COMMANDS.
COMMAND_EXAMPLES = {
    "fit": {
        "Find five clusters in standardized columns": "customers.csv -k 5 --scale standard -o segments",
        "Select k, and impute missing values": "customers.csv -k auto --missing mean -o auto_k",
        "Cluster two columns, and show example names": "customers.csv -k 3 --columns age,income --show name -o two",
        "Cluster documents by topic": "tickets.csv -k 4 --text body -o topics",
        "Find dense regions of any shape": "customers.csv --method dbscan --missing skip -o dense",
        "Run on Hadoop": "hdfs:///data/rows -k 100 -r hadoop -o hdfs:///data/out",
    },
    "predict": {
        "Assign new rows to the clusters of a fitted model": "segments next_month.csv -o labeled",
        "In a script, exit with 3 if the data has drifted": "segments next_month.csv --fail-on-drift -o checked",
    },
    "update": {"Add new rows to a model, and halve the old weights": "segments next_month.csv --decay 0.5 -o updated"},
    "export": {"Write a query that labels a table": "segments --format sql --table customers -o score.sql"},
    "sweep": {"Compare 2 to 8 clusters": "customers.csv -k 2..8 --scale standard -o compared"},
    "pack": {"Parse once, then pass the directory to fit instead of the file": "customers.csv -o packed"},
    "prepare": {"Write the blocks and the initial state": "customers.csv -k 5 -o prepared"},
    "tree": {"Show how fit -k auto -o auto_k selected k": "auto_k"},
    "build-runtime": {"Build a runtime for a driver with no network access": "-o runtime.tar.gz"},
    "clean": {
        "List the abandoned runs under the current directory": ".",
        "Remove those that have been idle for a week": ". --older-than 168 --remove",
    },
}
QUICK_START_COMMANDS = ("fit", "predict", "sweep")
COMMANDS_WITHOUT_JOBS = ("tree", "build-runtime", "export")
# Each pass of a sweep sends the centers of every k to every task.
MAX_SWEEP_K_COUNT = 200


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Preserves the line breaks of the examples, and limits the width to HELP_WIDTH."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, width=min(shutil.get_terminal_size().columns, HELP_WIDTH) - 2)


def get_option_group(name: str) -> str:
    """Return the help section for `name`: an option's first flag, or a positional argument's metavar."""
    return next((title for title, names in OPTION_GROUPS.items() if name in names.split()), DEFAULT_OPTION_GROUP)


def format_command_examples(command: str) -> list[str]:
    return [
        f"  # {description}\n  mrkmeans {command} {arguments}"
        for description, arguments in COMMAND_EXAMPLES[command].items()
    ]


def format_help_description(purpose: str, examples: list[str]) -> str:
    return f"{wrap_help_text(purpose)}\n\nexamples:\n" + "\n".join(examples)


def wrap_help_text(text: str) -> str:
    return textwrap.fill(text, HELP_WIDTH - 2, break_on_hyphens=False)


class _Parser(argparse.ArgumentParser):
    def __init__(self, shows_all_options: bool, **kwargs: Any) -> None:
        super().__init__(formatter_class=_HelpFormatter, add_help=False, **kwargs)
        self._shows_all_options = shows_all_options
        self._groups: dict[str, Any] = {}

    def add_groups(self) -> None:
        """Add the help sections in display order, and the help options. Call this after `add_subparsers`."""
        self._groups = {title: self.add_argument_group(title) for title in (*OPTION_GROUPS, DEFAULT_OPTION_GROUP)}
        self.add_grouped_argument("-h", "--help", action="help", help="show the common options")
        self.add_grouped_argument("--help-all", action="help", help="show all options")

    def add_grouped_argument(self, *names: str, **kwargs: Any) -> None:
        """Call `add_argument` on the argument's help section, hiding it if that section is not shown."""
        title = get_option_group(names[0] if names[0].startswith("-") else kwargs["metavar"])
        if not (self._shows_all_options or title in SHORT_HELP_GROUPS):
            kwargs["help"] = argparse.SUPPRESS
        self._groups[title].add_argument(*names, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    runner_options, remaining_arguments = parse_runner_arguments(arguments)
    quick_start_examples = [format_command_examples(name)[0] for name in QUICK_START_COMMANDS]
    shows_all_options = "--help-all" in remaining_arguments
    parser = _Parser(
        shows_all_options,
        prog="mrkmeans",
        description=format_help_description(mrkmeans.__doc__ or "", quick_start_examples),
        epilog="mrkmeans COMMAND --help shows a command's options, and more examples.",
    )
    parser.set_defaults(runner_options=runner_options, quiet=False, verbose=False, json=False, output=".")
    parser.set_defaults(fail_on_drift=False)
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")
    _add_commands(commands, shows_all_options)
    parser.add_groups()
    parser.add_grouped_argument("--version", action="version", version=mrkmeans.__version__, help="show the version")
    parsed_arguments, unknown_arguments = parser.parse_known_args(remaining_arguments)
    # A packed table or a model determines some options, so an explicit default value differs from an omitted option.
    flags = {argument.partition("=")[0] for argument in remaining_arguments}
    defaults = get_default_options(command) if (command := parsed_arguments.command) in COMMAND_OPTION_NAMES else {}
    parsed_arguments.keywords = {
        get_keyword(OPTION_DECLARATIONS[name]): value
        for name, default in defaults.items()
        if (value := getattr(parsed_arguments, name)) != default or OPTION_DECLARATIONS[name].flag in flags
    }
    command_parser = commands.choices[parsed_arguments.command]
    if unknown_arguments:
        command_parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    try:
        check_runner_flags(
            runner_options,
            None
            if parsed_arguments.command in COMMANDS_WITHOUT_JOBS
            else vars(parsed_arguments).get("runner") or "inline",
        )
    except UserError as error:
        command_parser.error(str(error))
    return parsed_arguments


def _add_commands(commands: Any, shows_all_options: bool) -> None:
    def add_command(name: str, required_usage: str, purpose: str) -> _Parser:
        command_parser = commands.add_parser(
            name,
            shows_all_options=shows_all_options,
            help=purpose,
            usage=f"mrkmeans {name} {required_usage}" + " [options]" * (name != "tree"),
            description=format_help_description(f"{purpose[0].upper()}{purpose[1:]}.", format_command_examples(name)),
            epilog=wrap_help_text(MRJOB_HELP_EPILOG)
            if shows_all_options and name not in COMMANDS_WITHOUT_JOBS
            else None,
            allow_abbrev=False,
        )
        command_parser.add_groups()
        if "MODEL" in required_usage:
            command_parser.add_grouped_argument(
                "model", metavar="MODEL", help="a model.json, or the directory that contains it"
            )
        if "INPUT" in required_usage:
            command_parser.add_grouped_argument(
                "inputs", nargs="+", metavar="INPUT", help="files, globs or directories, or a packed table"
            )
            command_parser.add_grouped_argument(
                "-o", "--output", required=name != "sweep", metavar="DIR", help="a new or empty directory"
            )
        return command_parser

    fit = add_command("fit", "INPUT... -k N|auto -o DIR", "cluster a table, and write labels, a model and a report")
    predict = add_command(
        "predict", "MODEL INPUT... -o DIR", "label a table with a saved model, and check it for drift"
    )
    update = add_command("update", "MODEL INPUT... -o DIR", "add new rows to a k-means model, without its old rows")
    export = add_command("export", "MODEL --format NAME -o FILE", "write a scorer that needs no mrkmeans")
    sweep = add_command("sweep", "INPUT... -k FROM..TO", "fit a range of k, and score each")
    pack = add_command("pack", "INPUT... -o DIR", "parse a table once, for fit, sweep and predict to read")
    prepare = add_command("prepare", "INPUT... -k N -o DIR", "pack a table and seed it, to run rounds manually")
    add_command("tree", "MODEL", "print the splits and merges of a -k auto model")
    clean = add_command("clean", "[DIR...]", "list the work directories of abandoned runs, or remove them")
    build_runtime = add_command("build-runtime", "-o FILE", "archive Python and the libraries for a cluster's tasks")
    build_runtime.add_grouped_argument(
        "-o", "--output", required=True, metavar="FILE", help="the archive, such as runtime.tar.gz"
    )
    help_text = "the nodes' processor architecture (default: %(default)s)"
    build_runtime.add_grouped_argument(
        "--platform", choices=list(ARCHITECTURES), default=get_default_platform(), help=help_text
    )

    sweep.add_grouped_argument(
        "-k", dest="k_values", type=_parse_k_range, required=True, metavar="FROM..TO", help="numbers of clusters to try"
    )
    for command in COMMAND_OPTION_NAMES:
        _add_option_arguments(
            commands.choices[command], get_default_options(command), INHERITED_OPTION_NAMES.get(command, ())
        )
    for command_parser in predict, update:
        help_text = "exit with 3 if the rows differ from those that the model was fitted on"
        command_parser.add_grouped_argument("--fail-on-drift", action="store_true", help=help_text)
    _add_export_arguments(export)
    _add_clean_arguments(clean)
    for command_parser in fit, pack, predict, update, sweep, prepare, clean, build_runtime:
        command_parser.add_grouped_argument("-q", "--quiet", action="store_true", help="show no progress")
    for command_parser in fit, pack, predict, update, sweep, prepare, clean:
        command_parser.add_grouped_argument("-v", "--verbose", action="store_true", help="show mrjob's messages too")
        if command_parser is not prepare:
            command_parser.add_grouped_argument(
                "--json", action="store_true", help="print the summary as one JSON object"
            )


def _add_export_arguments(export: _Parser) -> None:
    export.add_grouped_argument("-o", "--output", required=True, metavar="FILE", help="a local file")
    export.add_grouped_argument("--format", required=True, choices=EXPORT_FORMATS, help="the scorer's format")
    export.add_grouped_argument("--dialect", choices=SQL_DIALECTS, help=f"for sql (default: {SQL_DIALECTS[0]})")
    export.add_grouped_argument(
        "--table", metavar="NAME", help=f"for sql: the table to label (default: {DEFAULT_TABLE})"
    )


def _add_clean_arguments(clean: _Parser) -> None:
    clean.add_grouped_argument(
        "directories", nargs="*", metavar="DIR", help="local output directories, or their ancestors"
    )
    clean.add_grouped_argument("--remove", action="store_true", help="remove them; without this they are only listed")
    help_text = "skip a run that was active in the last HOURS, so that it can be resumed (default: 24)"
    clean.add_grouped_argument("--older-than", type=float, default=24.0, metavar="HOURS", help=help_text)
    _add_option_arguments(clean, {"runner": None})


def _add_option_arguments(
    parser: _Parser, defaults: Mapping[str, object], inherited_names: Collection[str] = ()
) -> None:
    """Add the options that `defaults` names. `inherited_names` default to the model's values."""
    for name, default in defaults.items():
        declaration = OPTION_DECLARATIONS[name]
        flags = [declaration.flag, "--runner"] if declaration.flag == "-r" else [declaration.flag]
        if default is False:
            parser.add_grouped_argument(*flags, dest=name, action="store_true", help=declaration.help)
            continue
        default_text = "the model's" if name in inherited_names else default
        parser.add_grouped_argument(
            *flags,
            dest=name,
            action="extend" if declaration.parse is parse_names else "store",  # `--keep a --keep b` keeps both
            default=default,
            type=declaration.parse,
            choices=list(METHODS) if name == "method" else declaration.choices,
            metavar=declaration.metavar,
            help=declaration.help if default_text is None else f"{declaration.help} (default: {default_text})",
        )


def _parse_k_range(text: str) -> range:
    match = K_RANGE_PATTERN.fullmatch(text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) < int(match[1]) + MAX_SWEEP_K_COUNT:
        raise argparse.ArgumentTypeError(
            f"expected an ascending range of at most {MAX_SWEEP_K_COUNT} values, such as 2..20, not {text!r}"
        )
    return range(int(match[1]), int(match[2]) + 1)
