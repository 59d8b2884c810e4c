"""The parameters of scikit-learn's KMeans that the command line lacks."""

import dataclasses
import inspect
import numbers
from typing import Any

import numpy as np

from mrkmeans.errors import UserError
from mrkmeans.options.fit import FitOptions

# scikit-learn before 1.3 also accepted "auto" and "full".
ALGORITHMS = ("lloyd", "elkan", "auto", "full")
# scikit-learn's number of runs for n_init="auto" with init="random" or a function.
AUTO_RUN_COUNT = 10


@dataclasses.dataclass(eq=False, repr=False)
class ScikitOptions:
    n_init: Any = 1
    max_iter: int | None = None
    verbose: int = 0
    copy_x: bool = True
    algorithm: str = "lloyd"

    def check_scikit_options(self) -> None:
        rules = {
            "n_init": (
                _is_integer_at_least(self.n_init, 1) or self.n_init == "auto",
                '"auto" or an integer of at least 1',
            ),
            "max_iter": (self.max_iter is None or _is_integer_at_least(self.max_iter, 1), "an integer of at least 1"),
            "verbose": (
                _is_integer_at_least(self.verbose, 0) or _is_bool(self.verbose),
                "True, False or a non-negative integer",
            ),
            "copy_x": (_is_bool(self.copy_x), "True or False"),
            "algorithm": (self.algorithm in ALGORITHMS, '"lloyd" or "elkan"'),
        }
        for name, (is_valid, requirement) in rules.items():
            if not is_valid:
                raise UserError(f"{name} must be {requirement}, not {getattr(self, name)!r}")

    def create_options_per_run(self, options: FitOptions) -> list[FitOptions]:
        """Return the options of each run, with `max_iter` applied. Each run after the first gets a derived seed."""
        if self.max_iter is not None:
            is_default = options.max_rounds == FitOptions.max_rounds
            max_rounds = self.max_iter if is_default else min(self.max_iter, options.max_rounds)
            options = dataclasses.replace(options, max_rounds=max_rounds)
        extra_seeds = np.random.SeedSequence(options.random_state).generate_state(self._count_runs(options) - 1)
        return [options, *(dataclasses.replace(options, random_state=int(seed)) for seed in extra_seeds)]

    def _count_runs(self, options: FitOptions) -> int:
        is_function = callable(options.init)
        if is_function:
            _check_init_function(options)
        if not (options.seeding_method or is_function):  # `init` specifies the centers
            return 1
        is_comparable = not (options.finds_k or options.n_clusters is None or options.outliers == "auto")
        if self.n_init == "auto":
            return AUTO_RUN_COUNT if is_comparable and (is_function or options.seeding_method == "random") else 1
        if self.n_init > 1 and not is_comparable:
            raise UserError(
                'n_init above 1 needs a number of clusters, and no outliers="auto": otherwise the run with the most '
                f"clusters or outliers would have the lowest error. Omit n_init={self.n_init}."
            )
        return int(self.n_init)


def _check_init_function(options: FitOptions) -> None:
    if options.finds_k:
        raise UserError("a function for init needs a number of clusters. Set n_clusters, or use a seeding method.")
    try:
        inspect.signature(options.init).bind("X", options.n_clusters, random_state=None)
    except TypeError, ValueError:
        raise UserError("a function for init must take (X, n_clusters, random_state).") from None


def _is_integer_at_least(value: object, minimum: int) -> bool:
    return isinstance(value, numbers.Integral) and not _is_bool(value) and int(value) >= minimum


def _is_bool(value: object) -> bool:
    return isinstance(value, (bool, np.bool_))
