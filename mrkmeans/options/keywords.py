"""The types of the keyword options of the Python functions. `mrkmeans COMMAND --help-all` describes each."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

type PathArgument = str | os.PathLike[str]
type Names = str | Sequence[str]


class TableKeywords(TypedDict, total=False):
    keep: Names
    missing: Literal["error", "skip", "mean", "median"]
    delimiter: str
    decimal: str
    thousands: str
    encoding: str
    header: Literal["auto", "yes", "no"]
    skip_rows: int
    last_row: Literal["auto", "data"]
    quote: str
    bad_rows: int
    escape: str
    na: Names
    names: Names
    categories: Names
    text: str
    dates: Names
    reference_date: str
    runner: Literal["inline", "local", "hadoop", "emr", "spark"]
    spark_master: str
    runner_options: Mapping[str, Any]
    splits: int
    runtime: PathArgument
    labels: Literal["csv", "parquet", "none"]
    no_labels_header: bool
    dry_run: bool


class RoundKeywords(TypedDict, total=False):
    weight: str
    tol: float
    max_rounds: int
    max_time: float | str
    sample_rows: int


class DriftKeywords(TypedDict, total=False):
    drift_threshold: float
    drift_ignore: Names


class FitKeywords(TableKeywords, RoundKeywords, total=False):
    k: int | str
    method: Literal["means", "medoids", "fuzzy", "bisecting", "dbscan", "mean-shift"]
    init: PathArgument
    seed: int
    plain: bool
    columns: Names
    scale: Literal["none", "standard", "robust"]
    metric: Literal["auto", "euclidean", "cosine", "geo"]
    log: Names
    outliers: float | Literal["auto"]
    k0: int
    max_k: int
    lambda_: float
    gamma: float
    fuzziness: float
    t1: float
    t2: float
    frontier_rows: int
    eps: float
    min_rows: float
    cell_rows: int
    bandwidth: float
    probes: int
    min_size: float
    max_size: float
    balanced: bool
    fixed_centers: PathArgument
    preprocess: Literal["none", "auto"]
    clip: float
    profile: Names
    show: Names
    no_examples: bool


class PredictKeywords(TableKeywords, DriftKeywords, total=False):
    probes: int
    top_n: int


class UpdateKeywords(TableKeywords, RoundKeywords, DriftKeywords, total=False):
    decay: float
