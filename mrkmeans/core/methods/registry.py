"""The clustering methods by name, and the options that each supports."""

from collections.abc import Callable
from typing import Any

from mrkmeans.core.methods.dbscan import Dbscan
from mrkmeans.core.methods.fuzzy import FuzzyCMeans
from mrkmeans.core.methods.mean_shift import MeanShift
from mrkmeans.core.methods.means import KMeansMethod
from mrkmeans.core.methods.medoids import KMedoidsMethod
from mrkmeans.core.methods.method import Method, MethodSpec
from mrkmeans.core.methods.partitioned_seeding import PartitionedSeeding
from mrkmeans.core.methods.probed_means import ProbedKMeans
from mrkmeans.core.methods.split_merge import AutoK, Bisecting
from mrkmeans.core.seeding.initializer import Initializer
from mrkmeans.errors import UserError
from mrkmeans.options.fit import FitOptions

METHODS: dict[str, type[MethodSpec]] = {
    "means": KMeansMethod,
    "medoids": KMedoidsMethod,
    "fuzzy": FuzzyCMeans,
    "bisecting": Bisecting,
    "dbscan": Dbscan,
    "mean-shift": MeanShift,
}

# The options that only some methods support, each with a predicate for whether it was specified.
METHOD_SPECIFIC_OPTIONS: dict[str, Callable[[FitOptions], bool]] = {
    "-k auto": lambda options: options.has_auto_k,
    "--plain": lambda options: options.plain,
    "--frontier-rows": lambda options: options.frontier_rows is not None,
    "--outliers": lambda options: options.outliers is not None,
    "--metric cosine": lambda options: options.metric == "cosine",
    "--metric geo": lambda options: options.metric == "geo",
    "--probes": lambda options: options.probes is not None,
    "--min-size": lambda options: options.min_size is not None,
    "--max-size": lambda options: options.max_size is not None,
    "--balanced": lambda options: options.balanced,
    "--fixed-centers": lambda options: options.fixed_centers is not None,
    "--fuzziness": lambda options: options.fuzziness is not None,
    "--lambda": lambda options: options.split_above is not None,
    "--gamma": lambda options: options.merge_below is not None,
    "--eps": lambda options: options.eps is not None,
    "--min-rows": lambda options: options.min_rows is not None,
    "--cell-rows": lambda options: options.cell_rows is not None,
    "--bandwidth": lambda options: options.bandwidth is not None,
}
# The options that a method supports unless they are in its `unsupported_options`, each with the same kind of predicate.
COMMON_METHOD_OPTIONS: dict[str, Callable[[FitOptions], bool]] = {
    "-k": lambda options: options.n_clusters is not None,
    "--init": lambda options: options.seeding_method != FitOptions.init,
    "--tol": lambda options: bool(options.tol),
    "--max-rounds": lambda options: options.max_rounds != FitOptions.max_rounds,
    "--max-time": lambda options: options.max_time is not None,
}


def get_method_class(options: FitOptions) -> type[Method[Any]]:
    """Return the class of the method that runs the first rounds of a fit."""
    if not issubclass(method_class := METHODS[options.method], Method):
        raise UserError(f"--method {options.method} has no rounds to run manually. Use `mrkmeans fit`.")
    if options.is_constrained:
        raise UserError("size limits and --fixed-centers have no rounds to run manually. Use `mrkmeans fit`.")
    if options.probes:
        return ProbedKMeans
    return AutoK if options.finds_k and not method_class.is_split_merge else method_class


def create_initial_state(initializer: Initializer) -> Method[Any]:
    """Seed the method on the driver or, if the sample is too small for k, return the round that seeds it in tasks."""
    method_class = get_method_class(initializer.options)
    if not PartitionedSeeding.is_required(initializer):
        return method_class.from_initializer(initializer)
    return PartitionedSeeding.from_method_class(initializer, method_class)


def is_required_k_missing(options: FitOptions) -> bool:
    """Return True if the method requires a cluster count and `options` does not determine one."""
    return options.is_k_unspecified and "-k" not in METHODS[options.method].unsupported_options


def check_fit_options(options: FitOptions) -> None:
    """Raise UserError for an out-of-range value or an unsupported combination of options."""
    if not isinstance(options.method, str) or options.method not in METHODS:
        raise UserError(f"--method (method) must be one of {', '.join(METHODS)}, not {options.method!r}")
    options.check_fit_values()
    for flag in METHODS[options.method].unsupported_options:
        if COMMON_METHOD_OPTIONS[flag](options):
            reason = "determines the clusters automatically" if flag in ("-k", "--init") else "has no rounds"
            raise UserError(f"{flag} does not combine with --method {options.method}, which {reason}. Omit {flag}.")
    for flag, is_specified in METHOD_SPECIFIC_OPTIONS.items():
        if is_specified(options) and flag not in METHODS[options.method].supported_options:
            supporting_methods = " or ".join(
                name for name, method in METHODS.items() if flag in method.supported_options
            )
            raise UserError(
                f"{flag} does not combine with --method {options.method}: it requires --method {supporting_methods}"
            )
