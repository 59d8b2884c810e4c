"""Options for fitting, their limits and their validation. The command line and the estimator share them."""

import dataclasses
import math
import numbers
import re
from collections.abc import Sized
from typing import Any

from mrkmeans.errors import UserError
from mrkmeans.options.declaration import declare_option, get_option_declarations
from mrkmeans.options.read import IMPUTATION_POLICIES, parse_names, to_string_tuple
from mrkmeans.record import Record

SEEDING_METHODS = ("breathing", "k-means++", "random", "canopy", "density")
DEFAULT_K = 8
DEFAULT_MAX_K = 1000
DEFAULT_FUZZINESS = 2.0
# The limits on k and on k × d if `FitOptions.supports_large_k`. The centers are sent to every task.
MAX_LARGE_K, MAX_LARGE_CENTER_VALUES = 2**18, 2**28
# The limit on k otherwise, where the cost of seeding grows with k².
MAX_CLUSTERS = 20_000
# Each DBSCAN partition has a fixed cost of a few milliseconds, which would dominate in smaller partitions.
MIN_PARTITION_ROWS = 32
MAX_CENTER_VALUES = 2**24
# DBSCAN never compares a row with every cluster, so its limit is higher than MAX_CLUSTERS.
MAX_DBSCAN_CLUSTERS = 2**20
# The limit on k × nonempty columns for sparse rows. Each task allocates a float32 matrix of that size.
MAX_SPARSE_CENTER_VALUES = 2**27
# Some arrays have one entry per column of a sparse vector, including the empty columns.
MAX_SPARSE_COLUMNS = 2**24
# Squares and weighted sums of values up to this size stay inside float64's range.
MAX_ABSOLUTE_VALUE = 1e90
# The minimum `eps`, `min_rows` or `bandwidth`. Its square is also well inside float64's range.
MIN_LENGTH = 1e-100
# Limits on the sample, and separately on the in-memory part of the frontier: bytes of values, and rows.
MEMORY_BUDGET_BYTES = 2**28
MEMORY_BUDGET_ROWS = 2**22
# The entire frontier, which is stored on disk, may be this multiple of the memory budget.
FRONTIER_BUDGET_FACTOR = 8
# Approximate rounds have no fixed point, so --probes implies this tolerance.
DEFAULT_PROBES_TOLERANCE = 0.002
K_RANGE_PATTERN = re.compile(r"([0-9]{1,9})\.\.([0-9]{1,9})")
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def parse_cluster_count(text: str) -> int | str:
    return text if text == "auto" or K_RANGE_PATTERN.fullmatch(text) else int(text)


def parse_fraction_or_auto(text: str) -> float | str:
    return text if text == "auto" else float(text)


def to_int_if_integral(number: str | float) -> float:
    """Return `number` as an int if it is integral and its magnitude is below 2**53, and otherwise as a float."""
    return int(value) if (value := float(number)).is_integer() and abs(value) < 2**53 else value


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, a number with an optional suffix s, m or h."""
    unit = SECONDS_PER_UNIT.get(text[-1:])
    return float(text[:-1]) * unit if unit else float(text)


@dataclasses.dataclass(eq=False, repr=False)
class FitOptions(Record):
    n_clusters: Any = declare_option(
        None,
        "-k",
        "number of clusters; auto or a range chooses it",
        parse=parse_cluster_count,
        metavar="N|auto|FROM..TO",
    )
    method: str = declare_option(
        "means", "--method", "clustering method"
    )  # the choices are in core/methods/registry.py
    init: Any = declare_option(
        SEEDING_METHODS[0],
        "--init",
        f"{', '.join(SEEDING_METHODS)}, a table of initial centers, or a model",
        metavar="NAME|FILE",
    )
    random_state: Any = declare_option(0, "--seed", "seed of every random choice", parse=int, metavar="N")
    plain: bool = declare_option(False, "--plain", "one Lloyd iteration per round")
    tol: float = declare_option(
        0.0,
        "--tol",
        "stop when a round lowers the error by less than this fraction",
        parse=float,
        metavar="X",
    )
    max_rounds: int = declare_option(1000, "--max-rounds", "stop after this many rounds", parse=int, metavar="N")
    scale: str = declare_option(
        "none",
        "--scale",
        "standard gives each column variance 1; robust uses its quartiles",
        choices=("none", "standard", "robust"),
    )
    metric: str = declare_option(
        "auto",
        "--metric",
        "distance metric; auto is euclidean, but geo for a latitude and a longitude, and cosine for text",
        choices=("auto", "euclidean", "cosine", "geo"),
    )
    outliers: Any = declare_option(
        None,
        "--outliers",
        "exclude distant rows, as cluster -1",
        parse=parse_fraction_or_auto,
        metavar="FRACTION|auto",
    )
    k0: int | None = declare_option(None, "--k0", "with -k auto: initial number of clusters", parse=int, metavar="N")
    max_k: int | None = declare_option(
        None, "--max-k", f"with -k auto: maximum number of clusters (default: {DEFAULT_MAX_K})", parse=int, metavar="N"
    )
    split_above: float | None = declare_option(
        None, "--lambda", "bisecting: split while the mean distance is this or more", parse=float, metavar="X"
    )
    merge_below: float | None = declare_option(
        None, "--gamma", "bisecting: merge centers nearer than this", parse=float, metavar="X"
    )
    fuzziness: float | None = declare_option(
        None,
        "--fuzziness",
        f"fuzzy: the exponent m (default: {DEFAULT_FUZZINESS:g})",
        parse=float,
        metavar="M",
    )
    t1: float | None = declare_option(None, "--t1", "canopy: the loose radius", parse=float, metavar="X")
    t2: float | None = declare_option(None, "--t2", "canopy: the tight radius", parse=float, metavar="X")
    sample_rows: int | None = declare_option(
        None, "--sample-rows", "rows in the driver's sample (default: 256 MB of rows)", parse=int, metavar="N"
    )
    frontier_rows: int | None = declare_option(
        None,
        "--frontier-rows",
        "maximum rows in a round's frontier (default: 2 GB of rows)",
        parse=int,
        metavar="N",
    )
    max_time: float | None = declare_option(
        None,
        "--max-time",
        "stop seeding and iterating after this long, then label: 90s, 30m, 2h",
        parse=parse_duration,
        metavar="TIME",
    )
    log: Any = declare_option(
        None,
        "--log",
        "columns of skewed values, to cluster by their logarithms",
        parse=parse_names,
        metavar="A,B|auto",
    )
    eps: float | None = declare_option(
        None, "--eps", "dbscan: the neighborhood radius (default: chosen from the sample)", parse=float, metavar="X"
    )
    min_rows: float | None = declare_option(
        None,
        "--min-rows",
        "dbscan: the rows, or the weight, within --eps that make a core row (default: 5, or chosen with --eps)",
        parse=to_int_if_integral,
        metavar="N",
    )
    cell_rows: int | None = declare_option(
        None,
        "--cell-rows",
        "dbscan: rows per partition, 32 or more (default: 131,072)",
        parse=int,
        metavar="N",
    )
    bandwidth: float | None = declare_option(
        None, "--bandwidth", "mean-shift: a window's radius (default: chosen from the sample)", parse=float, metavar="X"
    )
    probes: int | None = declare_option(
        None,
        "--probes",
        "approximate search for large k: compare a row only with its N nearest groups of centers",
        parse=int,
        metavar="N",
    )
    min_size: float | None = declare_option(
        None, "--min-size", "minimum rows, or weight, in a cluster", parse=to_int_if_integral, metavar="N"
    )
    max_size: float | None = declare_option(
        None, "--max-size", "maximum rows, or weight, in a cluster", parse=to_int_if_integral, metavar="N"
    )
    balanced: bool = declare_option(False, "--balanced", "make the cluster sizes as equal as possible")
    fixed_centers: Any = declare_option(
        None, "--fixed-centers", "a table of centers that do not move, and count toward -k", metavar="FILE"
    )
    preprocess: str = declare_option(
        "none", "--preprocess", "auto chooses each column's encoding, and prints it as flags", choices=("none", "auto")
    )
    clip: float | None = declare_option(
        None, "--clip", "with --scale: limit the scaled values to ±X, against extreme rows", parse=float, metavar="X"
    )

    @property
    def has_size_limits(self) -> bool:
        return self.balanced or self.min_size is not None or self.max_size is not None

    @property
    def has_mean_centers(self) -> bool:
        """Whether the fit runs until each center is the mean of its cluster's encoded rows."""
        may_stop_early = self.effective_tol or self.max_time is not None or self.max_rounds != FitOptions.max_rounds
        return self.method == "means" and not (may_stop_early or self.is_constrained)

    @property
    def is_constrained(self) -> bool:
        return self.has_size_limits or self.fixed_centers is not None

    @property
    def supports_large_k(self) -> bool:
        """Whether the limits are MAX_LARGE_K and MAX_LARGE_CENTER_VALUES, for dense rows."""
        has_scalable_seeding = self.seeding_method in ("breathing", "random", None)
        return (
            self.method == "means"
            and has_scalable_seeding
            and not (self.finds_k or self.outliers or self.is_constrained)
        )

    @property
    def effective_tol(self) -> float:
        return self.tol or (DEFAULT_PROBES_TOLERANCE if self.probes else 0.0)

    @property
    def allows_geo_detection(self) -> bool:
        """Whether `metric` is "auto" and no other option is incompatible with the geo metric."""
        needs_euclidean = self.t1 is not None or self.method in ("bisecting", "fuzzy")
        return self.metric == "auto" and self.scale == "none" and not to_string_tuple(self.log) and not needs_euclidean

    @property
    def seeding_method(self) -> str | None:
        """The seeding method, or None if `init` specifies the centers."""
        return self.init if isinstance(self.init, str) and self.init in SEEDING_METHODS else None

    @property
    def k_range(self) -> tuple[int, int] | None:
        """The inclusive bounds of `-k FROM..TO`, or None."""
        match = isinstance(self.n_clusters, str) and K_RANGE_PATTERN.fullmatch(self.n_clusters)
        return (int(match[1]), int(match[2])) if match else None

    @property
    def has_auto_k(self) -> bool:
        return self.n_clusters == "auto" or self.k_range is not None

    @property
    def finds_k(self) -> bool:
        return self.has_auto_k or self.method == "bisecting"

    @property
    def outlier_fraction(self) -> float:
        """The fraction of rows to exclude, or 0 unless `outliers` is a number."""
        return 0.0 if self.outliers in (None, "auto") else float(self.outliers)

    def check_fit_values(self) -> None:
        """Raise UserError for invalid or conflicting values. `registry.check_fit_options` adds per-method checks."""
        check_choices(self)
        if not self.has_auto_k:
            check_number(self, "n_clusters", 1, MAX_LARGE_K if self.supports_large_k else MAX_CLUSTERS, is_integer=True)
        if self.outliers != "auto":
            check_number(self, "outliers", 0, 0.5)
        for name in "k0", "max_k":
            check_number(self, name, 1, MAX_CLUSTERS, is_integer=True)
        for name in "max_rounds", "sample_rows", "frontier_rows", "probes":
            check_number(self, name, 1, is_integer=True)
        check_number(self, "cell_rows", MIN_PARTITION_ROWS, is_integer=True)
        for name in "tol", "max_time", "split_above", "merge_below", "t1", "t2", "min_size":
            check_number(self, name, 0, MAX_ABSOLUTE_VALUE)
        for name in "eps", "min_rows", "bandwidth", "max_size", "clip":
            check_number(self, name, MIN_LENGTH, MAX_ABSOLUTE_VALUE)
        check_number(self, "random_state", 0, 2**63, is_integer=True)
        check_number(self, "fuzziness", 1.01, 100)
        for name in "plain", "balanced":
            if getattr(self, name) not in (True, False):
                raise UserError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for is_conflict, message in self._list_conflicts():
            if is_conflict:
                raise UserError(message)

    def _list_conflicts(self) -> list[tuple[bool, str]]:
        method_flag, is_bisecting = f"--method {self.method}", self.method == "bisecting"

        def is_any_set(*values: object) -> bool:
            return any(value is not None for value in values)

        return [
            (self.plain and is_any_set(self.frontier_rows), "--frontier-rows does not combine with --plain"),
            (
                self.metric == "geo"
                and (self.scale != "none" or bool(to_string_tuple(self.log)) or is_any_set(self.t1)),
                "--metric geo does not combine with --scale, --log or --t1: it needs untransformed degrees",
            ),
            (
                is_any_set(self.probes) and (self.finds_k or is_any_set(self.outliers, self.frontier_rows)),
                "--probes does not combine with -k auto, --outliers or --frontier-rows",
            ),
            (
                self.is_constrained and (self.finds_k or self.plain or is_any_set(self.outliers, self.probes, self.t1)),
                "size limits and --fixed-centers do not combine with -k auto, --plain, --outliers, --probes or --t1",
            ),
            (
                self.balanced and is_any_set(self.min_size, self.max_size),
                "--balanced does not combine with --min-size or --max-size",
            ),
            (
                (self.min_size or 0) > (self.max_size or math.inf),
                f"--min-size ({self.min_size}) must be at most --max-size ({self.max_size})",
            ),
            (
                self.k_range is not None and not 1 <= self.k_range[0] <= self.k_range[1] <= MAX_CLUSTERS,
                f"-k {self.n_clusters} must be an ascending range within 1..{MAX_CLUSTERS}",
            ),
            (is_any_set(self.k_range) and is_any_set(self.max_k), "--max-k does not combine with -k FROM..TO"),
            (is_any_set(self.clip) and self.scale == self.preprocess == "none", "--clip needs --scale"),
            (is_any_set(self.k0, self.max_k) and not self.finds_k, "--k0 and --max-k need -k auto"),
            (
                is_any_set(self.k0) and self.seeding_method is None,
                "--k0 does not combine with a table of initial centers",
            ),
            (is_bisecting and self.n_clusters not in (None, "auto"), f"{method_flag} finds k itself: omit -k"),
            (is_bisecting and not self.split_above, f"{method_flag} needs --lambda, above 0"),
            (is_any_set(self.t1, self.t2) and self.seeding_method != "canopy", "--t1 and --t2 need --init canopy"),
            (is_any_set(self.t1) != is_any_set(self.t2), "pass both --t1 and --t2, or neither"),
            (
                is_any_set(self.t1) and not 0 < (self.t2 or 0) <= (self.t1 or 0),
                f"--t2 must be above 0 and at most --t1 ({self.t1}), not {self.t2}",
            ),
        ]

    @property
    def is_k_unspecified(self) -> bool:
        """Whether no option determines the number of clusters."""
        return self.n_clusters is None and not (
            self.finds_k or self.seeding_method is None or self.t1 or self.fixed_centers is not None
        )

    def get_initial_k(self, initial_centers: Sized | None) -> int | None:
        """Return the initial number of centers. None means the number of canopies, or 1 if `finds_k`."""
        return len(initial_centers) if initial_centers is not None else self.k0 if self.finds_k else self.n_clusters

    def get_max_sample_rows(self, row_bytes: int) -> int:
        return self.sample_rows or min(MEMORY_BUDGET_ROWS, MEMORY_BUDGET_BYTES // row_bytes)

    def get_max_frontier_rows(self, d: int) -> int:
        return 0 if self.plain else self.frontier_rows or FRONTIER_BUDGET_FACTOR * get_max_in_memory_rows(d)


def get_max_in_memory_rows(d: int) -> int:
    """Return the maximum number of frontier rows with `d` columns that are iterated on in memory."""
    return min(MEMORY_BUDGET_ROWS, MEMORY_BUDGET_BYTES // (8 * d))


def check_choices(options: Any) -> None:
    for name, declaration in get_option_declarations(options).items():
        value = getattr(options, name)
        if declaration.choices and not _is_unset(options, name) and value not in declaration.choices:
            raise UserError(
                f"{declaration.flag} ({name}) must be one of {', '.join(declaration.choices)}, not {value!r}"
            )


def check_number(options: Any, name: str, minimum: float, maximum: float = math.inf, is_integer: bool = False) -> None:
    value = getattr(options, name)
    is_number = isinstance(value, numbers.Integral if is_integer else numbers.Real) and not isinstance(value, bool)
    if _is_unset(options, name) or (is_number and minimum <= value <= maximum):
        return
    range_text = f"of at least {minimum:,}" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
    flag = get_option_declarations(options)[name].flag
    raise UserError(f"{flag} must be {'an integer' if is_integer else 'a number'} {range_text}, not {value!r}")


def _is_unset(options: Any, name: str) -> bool:
    """Return True if the option `name` is None and its default is None. None is invalid for any other default."""
    return getattr(options, name) is None and getattr(type(options), name) is None


def check_sparse_options(options: FitOptions, missing: str, is_text: bool) -> None:
    """Raise UserError for an option that sparse rows or --text do not support."""
    unsupported_flags = {
        f"--method {options.method}": options.method != "means",
        f"--scale {options.scale}": options.scale != "none",
        f"--metric {options.metric}": options.metric == "geo" or (is_text and options.metric == "euclidean"),
        "--log": bool(to_string_tuple(options.log)),
        "--outliers": options.outliers is not None,
        "--min-size, --max-size, --balanced or --fixed-centers": options.is_constrained,
        "--probes": options.probes is not None,
        "--init canopy": options.seeding_method == "canopy",
        f"--missing {missing}": missing in IMPUTATION_POLICIES and not is_text,
    }
    for flag, is_set in unsupported_flags.items():
        if is_set:
            remedy = "" if is_text else ", or make the vector dense with --columns 'NAME[:]'"
            raise UserError(f"{flag} does not work on {'--text' if is_text else 'sparse rows'}. Omit it{remedy}.")
