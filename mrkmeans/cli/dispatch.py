"""Convert parsed arguments into a call of the command's function."""

import argparse
from typing import Any

from mrkmeans.options.request import Request
from mrkmeans.report.command_result import CommandResult
lazy from mrkmeans import api, commands
lazy from mrkmeans.cli.clean import run_clean_command


def dispatch_command(arguments: argparse.Namespace) -> CommandResult:
    keywords: Any = {**arguments.keywords, "runner_options": arguments.runner_options}

    def create_request() -> Request:
        return Request.from_keywords(arguments.command, arguments.inputs, arguments.output or "", keywords)

    match arguments.command:
        case "fit":
            return api.fit_model(arguments.inputs, arguments.output, **keywords)
        case "predict":
            return api.predict_labels(arguments.model, arguments.inputs, arguments.output, **keywords)
        case "update":
            return api.update_model(arguments.model, arguments.inputs, arguments.output, **keywords)
        case "export":
            keywords |= {"format": arguments.format, "dialect": arguments.dialect, "table": arguments.table}
            return api.export_model(arguments.model, arguments.output, **keywords)
        case "sweep":
            return commands.run_sweep_command(create_request(), arguments.k_values)
        case "pack":
            return commands.run_pack_command(create_request())
        case "prepare":
            return commands.run_prepare_command(create_request())
        case "tree":
            return commands.run_tree_command(arguments.model)
        case "build-runtime":
            return commands.run_build_runtime_command(arguments.platform, arguments.output)
        case "clean":
            return run_clean_command(arguments)
    raise ValueError(f"unknown command {arguments.command!r}")
