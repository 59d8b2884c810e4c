"""Iterate the article's job (jobs/textbook.py) to its fixed point.

    python drivers/textbook.py data/six_points.csv data/six_start.csv [-r local]

The points and the initial means are small local tables. mrjob's runner options apply.
"""

import argparse
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator

import numpy as np

from mrkmeans import terminal
from mrkmeans.core.data.pass_statistics import ClusterStatistics
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.kernels.assignment import compute_squared_errors
from mrkmeans.core.methods.method import RoundResult
from mrkmeans.drivers.loop import Deadline, run_rounds
from mrkmeans.drivers.runners import create_platform
from mrkmeans.drivers.runners.mrjob_internals import parse_runner_arguments
from mrkmeans.drivers.runners.option_validation import check_runner_flags
from mrkmeans.drivers.runners.sizing import JobSize
from mrkmeans.errors import JobError, UserError
from mrkmeans.formats.readers.inference import infer_schema
from mrkmeans.formats.readers.splits import read_all_rows
from mrkmeans.formats.results.initial_centers import read_centers
from mrkmeans.jobs.textbook import TextbookJob
from mrkmeans.options.read import ReadOptions
from mrkmeans.options.run import RUNNERS, RunOptions
from mrkmeans.storage.local import find_local_files


@dataclasses.dataclass(frozen=True)
class TextbookState:
    """The state between two rounds: the files that hold the records, and the means and labels in them."""

    record_paths: list[str]
    centers: np.ndarray
    labels: np.ndarray | None = None
    round_result: RoundResult | None = None


def run_textbook_rounds(points: np.ndarray, centers: np.ndarray, options: RunOptions) -> Iterator[TextbookState]:
    """Yield the state after each round, until no mean changes."""

    def run_round(state: TextbookState, _deadline: Deadline) -> TextbookState:
        directory = runner.run_job(TextbookJob, state.record_paths, job_size)
        labels = np.empty(len(points), np.intp)
        for line in runner.storage.read_lines(directory, "part-*"):
            point_id, (_, mean_id, means) = map(json.loads, line.split(b"\t"))
            labels[point_id] = mean_id
        next_centers = np.array([position for _, position in means], float)
        squared_errors = compute_squared_errors(points, state.centers, labels)
        statistics = ClusterStatistics.from_rows(
            Rows.from_points(points).replace_labels(labels), squared_errors, len(next_centers)
        )
        round_result = RoundResult.from_statistics(
            state.centers, statistics, squared_errors.sum(), np.array_equal(next_centers, state.centers)
        )
        return TextbookState(runner.storage.resolve_glob(directory, "part-*"), next_centers, labels, round_result)

    with create_platform(options).open_temporary_runner(points.nbytes) as runner:
        records_path, mean_set = runner.scratch_directory / "records", list(enumerate(centers.tolist()))
        with open(records_path, "w") as file:
            file.writelines(f"{i}\t{json.dumps([point, None, mean_set])}\n" for i, point in enumerate(points.tolist()))
        job_size = JobSize(records_path.stat().st_size)
        yield from run_rounds(
            TextbookState(runner.stage_input_files(find_local_files([records_path])), centers), run_round
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("points")
    parser.add_argument("means")
    parser.add_argument("-r", "--runner", choices=RUNNERS)
    parser.add_argument("-v", "--verbose", action="store_true", help="show mrjob's messages")
    with terminal.capture_argparse_output():
        runner_options, remaining_arguments = parse_runner_arguments(sys.argv[1:])
        arguments = parser.parse_args(remaining_arguments)
    if arguments.verbose:
        logging.basicConfig(level=logging.INFO, handlers=[terminal.ProgressHandler()])
    try:
        check_runner_flags(runner_options, arguments.runner or "inline")
        schema = infer_schema(find_local_files([arguments.points]), ReadOptions())
        initial_centers = read_centers(arguments.means, schema.columns)
        options = RunOptions(arguments.runner, runner_options=runner_options)
        for round_number, state in enumerate(
            run_textbook_rounds(read_all_rows(schema).values, initial_centers, options), 1
        ):
            if status := terminal.print_result(f"round {round_number}: means {state.centers.round(3).tolist()}"):
                return status
    except (UserError, JobError) as error:
        terminal.print_error(str(error))
        return 2 if isinstance(error, UserError) else 1
    return 0


if __name__ == "__main__":
    terminal.initialize_streams()
    sys.exit(main())
