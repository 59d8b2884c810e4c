"""`KMeans`, the scikit-learn estimator. It runs the same driver loop and phases as the command line."""

import dataclasses
import math
import numbers
import os
import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from mrkmeans import terminal
from mrkmeans.core.data.rows import Rows
from mrkmeans.core.dbscan.parameters import CORE_FILE_PATTERN
from mrkmeans.core.encoders.one_hot import OneHotEncoder
from mrkmeans.core.encoders.tf_idf import TfIdfEncoder
from mrkmeans.core.kernels.parallel import use_thread_pool
from mrkmeans.core.methods.registry import check_fit_options, is_required_k_missing
from mrkmeans.core.model import Model
from mrkmeans.core.text.tokens import ColumnTokenFrequencies
from mrkmeans.drivers import estimator_driver
from mrkmeans.drivers.executors.memory import LabelArrays, MemoryExecutor
from mrkmeans.drivers.fit import get_fit_procedure
from mrkmeans.drivers.preprocessing import resolve_table_options
from mrkmeans.drivers.update import check_updatable
from mrkmeans.drivers.warm_start import (
    ENCODER_OPTIONS,
    check_model_columns,
    check_weight_column,
    derive_read_options,
    find_non_default_options,
    inherit_model_options,
    load_initial_model,
)
from mrkmeans.errors import UserError
from mrkmeans.estimator_input import (
    InputLoader,
    get_center_column_names,
    get_frame_column_names,
    is_data_frame,
    is_sparse_vector_model,
)
from mrkmeans.formats.results import model_file
from mrkmeans.formats.results.fit_result import FitResult
from mrkmeans.formats.results.initial_centers import get_initial_center_columns
from mrkmeans.formats.results.model_file import restore_options, serialize_fit_options, serialize_scikit_options
from mrkmeans.formats.schema.sample import generate_column_names
from mrkmeans.options.commands import UPDATE_FIT_OPTIONS, CommandOptions
from mrkmeans.options.fit import DEFAULT_K, MAX_CENTER_VALUES, FitOptions, check_number
from mrkmeans.options.read import ReadOptions, check_read_options, to_string_tuple
from mrkmeans.options.request import collect_options
from mrkmeans.options.run import RunOptions
from mrkmeans.options.scikit_learn import ScikitOptions
from mrkmeans.storage.local import LOCAL_STORAGE
lazy from mrkmeans.formats.results.core_points import load_core_points

# The maximum number of names listed in one warning.
MAX_WARNING_NAMES = 20


@dataclasses.dataclass(eq=False, repr=False)
class KMeans(
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    ClusterMixin,
    ScikitOptions,
    RunOptions,
    ReadOptions,
    FitOptions,
    BaseEstimator,
):
    """k-means to the exact fixed point, on an array, a sparse matrix, a data frame, documents, or paths.

    The parameters are the command line's options, and those of scikit-learn's KMeans. docs/python.md has examples.

    Parameters
    ----------
    n_clusters : int or str, default=None
        The number of clusters, "auto" to find it, or a range such as "4..8" to choose it from. The default is the
        number of centers in `init`, or else 8.
    method : {"means", "medoids", "fuzzy", "bisecting", "dbscan", "mean-shift"}, default="means"
        The method. Medoids are input rows; "fuzzy" gives each row a membership in every cluster; "bisecting" finds k
        from `split_above` and `merge_below`. "dbscan" finds dense regions of any shape, and "mean-shift" the peaks of
        the density; neither takes `n_clusters`.
    init : {"breathing", "k-means++", "random", "canopy", "density"}, centers, path or function, default="breathing"
        How to choose the initial centers, or the centers themselves: an array, a sparse matrix or a data frame. A
        path to a saved model also supplies its scaling, metric, columns and cluster indices. A function is
        called as `init(X, n_clusters, random_state=...)`, and returns the centers.
    random_state : int, RandomState or None, default=0
        The seed of every random choice. None selects a new seed for each fit.
    plain : bool, default=False
        Run one Lloyd iteration per round instead of many.
    tol : float, default=0.0
        Stop when a round lowers the error by less than this fraction. 0 runs to the fixed point.
    max_rounds : int, default=1000
        Stop after this many rounds. A round is one pass over all the rows.
    scale : {"none", "standard", "robust"}, default="none"
        "standard" gives each column variance 1, and "robust" uses its median and quartiles. Centers are still
        reported in the input's units.
    metric : {"auto", "euclidean", "cosine", "geo"}, default="auto"
        "cosine" scales rows and centers to length 1, and skips rows of zeros. "geo" takes a latitude and a longitude,
        and gives distances in km. "auto" is "geo" for columns with those names, "cosine" for `text`, or "euclidean".
    outliers : float or "auto", default=None
        Exclude distant rows, as cluster -1: this fraction of the weight (up to 0.5), or an estimated fraction.
    k0 : int, default=None
        With "auto", the initial number of clusters (1).
    max_k : int, default=None
        With "auto", the maximum number of clusters (1000).
    split_above : float, default=None
        For "bisecting": split a cluster while its rows' mean distance to its center is this or more.
    merge_below : float, default=None
        For "bisecting": merge centers whose distance is below this.
    fuzziness : float, default=None
        For "fuzzy": the exponent m, from 1.01 to 100 (2).
    t1, t2 : float, default=None
        For init="canopy": the loose and the tight radius.
    sample_rows : int, default=None
        The maximum number of rows in the seeding sample (256 MB of rows).
    frontier_rows : int, default=None
        The maximum number of rows near cluster boundaries that a round retains to iterate on (2 GB of rows, on disk).
    max_time : float, default=None
        Stop seeding and iterating after this many seconds. The result may then depend on the machine.
    log : list of str or "auto", default=None
        Columns of skewed values, to cluster by their logarithms.
    eps : float, default=None
        For "dbscan": the neighborhood radius, in the units of `transform`. By default it is chosen from the sample.
    min_rows : int or float, default=None
        For "dbscan": the minimum row count or weight within `eps` of a core row, including that row, as in
        scikit-learn's `min_samples`. By default it is 5, or is chosen along with `eps`.
    cell_rows : int, default=None
        For "dbscan": the approximate maximum rows per partition (131,072). It does not change the result.
    bandwidth : float, default=None
        For "mean-shift": the radius of a window. By default it is chosen from the sample.
    probes : int, default=None
        Search approximately, in `fit`, `predict` and `score`: compare a row only with the centers of this many nearest
        groups, out of about 2√k.
    min_size, max_size : float, default=None
        The limits on each cluster's rows or, with weights, on its weight. They hold exactly in `labels_`, and
        approximately in `predict`.
    balanced : bool, default=False
        Make the cluster sizes as equal as possible.
    fixed_centers : array, data frame or path, default=None
        Centers that do not move. They come first, and count toward `n_clusters`.
    preprocess : {"none", "auto"}, default="none"
        "auto" chooses `scale`, `log`, `clip`, `missing` and `categories`, unless they differ from their defaults.
    clip : float, default=None
        With `scale`: limit the scaled values to this magnitude.
    dates : list of str, default=None
        Date columns of a table, to cluster as days before `reference_date`.
    reference_date : str, default=None
        A date as YYYY-MM-DD. By default it is the latest date in the training rows.
    columns : list of str, default=None
        The columns of a table to cluster. By default, the numeric ones that are not ids or dates.
    keep : list of str, default=None
        Passthrough columns of a table, which are not clustered.
    weight : str, default=None
        The column that contains each row's weight.
    missing : {"error", "skip", "mean", "median"}, default="error"
        On a missing, NaN or infinite value: raise an error, give the row cluster -1, or impute the value.
    delimiter : str, default=None
        For text files: the character between fields, "tab" or "space". Detected by default.
    decimal : {".", ","}, default=None
        For text files: the decimal separator. Detected by default.
    thousands : str, default=None
        For text files: the thousands separator.
    encoding : str, default="utf-8"
        The encoding of text files.
    header : {"auto", "yes", "no"}, default="auto"
        Whether text files have a line of column names.
    skip_rows : int, default=0
        Lines to skip at the start of each text file.
    last_row : {"auto", "data"}, default="auto"
        "data" reads a last row that looks like totals, which is otherwise rejected.
    quote : str, default=None
        The character that encloses fields, or "none". By default it is ", and unbalanced quotes are rejected.
    bad_rows : int, default=0
        Allow this many rows that cannot be read. They get cluster -1, and `fit` lists them in `rejected_`.
    escape : str, default=None
        For text files: the escape character, such as a backslash.
    na : list of str or numbers, default=None
        For files and data frames: additional values that mean missing, such as -999 or ".".
    names : list of str, default=None
        For delimited text: the columns' names, replacing any header.
    categories : list of str or "auto", default=None
        Categorical columns to cluster with the numeric ones. A center has the fraction of each category.
    text : str, default=None
        A column of documents, to cluster by TF-IDF and cosine. X may then also be a list of documents.
    runner : {"inline", "local", "hadoop", "emr", "spark"}, default=None
        Where the passes run. By default, and with "inline", they are called directly in this process.
    splits : int, default=None
        Map tasks in each pass of a runner. By default it depends on the input size.
    runtime : str, default=None
        The path or URI of an archive from `mrkmeans build-runtime`, for a cluster's tasks. By default one is built.
    runner_options : dict, default=None
        mrjob's options by their names in mrjob.conf, such as {"num_cores": 1}.
    n_init : int or "auto", default=1
        Run with this many seeds, and keep the lowest `inertia_`. One run of the default `init` already moves centers
        out of poor local optima. "auto" is 10 for init="random" or a function, and otherwise 1.
    max_iter : int, default=None
        scikit-learn's name for `max_rounds`. If both are changed from their defaults, the lower one applies.
    verbose : int or bool, default=0
        Print a line for each run and each round.
    copy_x : bool, default=True
        Has no effect: X is never changed.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Has no effect: both algorithms reach the same fixed point.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (k, d)
        The centers, in the input's units. `predict`, `transform`, `score` and `save` use any change to them. For
        sparse rows and text, it is a SciPy csr_array if k × d is above 2^24.
    columns_ : ndarray of shape (d,)
        The names of the centers' columns: the numeric columns and then `column=category`, or else the terms.
    top_terms_ : list of k lists of str, or None
        With `text`, each center's highest-weighted terms.
    labels_ : ndarray of shape (n,)
        Each row's cluster; -1 for an outlier or a skipped row.
    rejected_ : list
        The rows that `bad_rows` allowed to be skipped, each with its `file`, `line`, `text` and `reason`.
    inertia_ : float
        The weighted sum of squared distances to the nearest center, without outliers, in the clustered units.
    n_clusters_ : int
        The number of centers, k.
    n_iter_ : int
        The number of rounds.
    converged_ : bool
        Whether the run reached its fixed point.
    tree_ : Tree or None
        The splits and merges by which k was found.
    evidence_ : SelectionEvidence or None
        For "auto", the `verdict`, the `score` of the chosen k, and `alternatives` as (k, score) pairs.
    medoid_indices_ : ndarray of shape (k,) or None
        For "medoids", the centers' row indices.
    core_sample_indices_ : ndarray or None
        For "dbscan", the core rows' indices. The centers are then the clusters' means, and `predict` uses the
        nearest core row.
    eps_, min_rows_, bandwidth_ : float or None
        The values that "dbscan" or "mean-shift" used.
    n_features_in_ : int
        The number of columns in the input, clustered or not.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The input's column names, if it had any.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> KMeans:
        options, initial_result = self._resolve_fit_options()
        if initial_result:  # select columns as that model's `predict` would
            loader = InputLoader(
                derive_read_options(self, initial_result.model.encoding), *_resolve_input_columns(initial_result)
            )
        else:
            choices = resolve_table_options(
                options,
                self,
                find_non_default_options(self, FitOptions) | find_non_default_options(self, ReadOptions),
                lambda read_options: InputLoader(read_options).survey_table(X, sample_weight, self),
            )
            options = collect_options(FitOptions, vars(options) | choices | {"preprocess": "none"})
            loader = InputLoader(
                collect_options(ReadOptions, vars(self) | choices),
                initial_center_columns=get_initial_center_columns(self),
            )
        paths = loader.get_paths(X)
        options_per_run, needs_rows = (
            self.create_options_per_run(options),
            sample_weight is not None or callable(self.init),
        )
        with terminal.set_verbose_output(bool(self.verbose)):
            if paths and not needs_rows and estimator_driver.needs_jobs(paths, self):
                estimator_fit = estimator_driver.fit_files(
                    paths, loader.read_options, self, options_per_run, initial_result
                )
            else:
                estimator_fit = estimator_driver.fit_array(
                    loader.load_data(X, sample_weight), self, options_per_run, initial_result
                )
        if initial_result:
            check_weight_column(self, estimator_fit.schema)
        input_columns: tuple[str, ...] = ()
        width = estimator_fit.result.centers.shape[1]
        if estimator_fit.schema:
            source = estimator_fit.schema.sources[0]
            names = tuple(name for name in source.column_names if name or not paths)
            # As in scikit-learn, a frame has feature names only if all of them are strings.
            has_feature_names = paths or (
                is_data_frame(X) and all(isinstance(name, str) for name in get_frame_column_names(X))
            )
            input_columns = names if has_feature_names and source.has_column_names else ()
            width = width if is_sparse_vector_model(estimator_fit.result) and not input_columns else len(names)
        saved_options = serialize_fit_options(
            options, loader.read_options, estimator_fit.initial_centers
        ) | serialize_scikit_options(self, estimator_fit.initial_centers)
        self._set_fitted_attributes(
            dataclasses.replace(estimator_fit.result, options=saved_options, input_columns=input_columns), width
        )
        self.labels_, self.rejected_ = estimator_fit.labels, list(estimator_fit.bad_rows)
        self._emit_fit_warnings(
            estimator_fit, None if options.finds_k else options.get_initial_k(estimator_fit.initial_centers)
        )
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None, decay: float = 1.0) -> KMeans:
        """Add the rows of `X` to the model, as `mrkmeans update` does, after multiplying the old weights by `decay`.

        On an unfitted estimator this is `fit`. Afterwards `labels_` is of `X`, and `inertia_` of all the rows so far.
        """
        CommandOptions(decay=decay).check_command_options()
        if not hasattr(self, "_result"):
            check_updatable(self.method, self.is_constrained)
            return self.fit(X, sample_weight=sample_weight)
        result, loader = self._get_current_result(), self._create_loader()
        check_updatable(result.model.method, result.is_constrained)
        data = loader.load_data(X, loader.extract_weights(X) if sample_weight is None else sample_weight)
        _warn_of_unseen_categories(result.model, data.token_counts, stacklevel=3)
        options = dataclasses.replace(
            FitOptions(), **{name: getattr(self, name) for name in (*UPDATE_FIT_OPTIONS, *ENCODER_OPTIONS)}
        )
        with use_thread_pool(self.thread_count):
            result, self.labels_, is_repeated = estimator_driver.update_array(data, result, decay, options)
        if is_repeated:  # unlike a scheduler's retry, a caller may repeat a batch on purpose
            warnings.warn("The model had already seen the same rows, and has now counted them again.", stacklevel=2)
        self.rejected_ = list(data.bad_rows)
        self._set_fitted_attributes(result, self.n_features_in_)
        return self

    def predict_top_n(self, X: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of each row's `n` nearest centers and the distances to them, as two (rows, n) arrays."""
        CommandOptions(top_n=n).check_command_options()
        executor, model = self._load_table(self._get_current_result().model, X)
        model.check_top_n(n)
        with use_thread_pool(self.thread_count):
            return executor.find_top_clusters(model, n)

    def predict(self, X: Any) -> np.ndarray:
        """Return the (n,) cluster index of each row, or -1 for an outlier or a skipped row."""
        result, loader = self._get_current_result(), self._create_loader()
        if (paths := loader.get_paths(X)) and estimator_driver.needs_jobs(paths, self):
            labels, token_counts = estimator_driver.predict_files(paths, loader.read_options, self, result)
            _warn_of_unseen_categories(result.model, token_counts, stacklevel=3)
            return labels
        return self._label_input(result, X).concatenate_labels()

    def transform(self, X: Any) -> np.ndarray:
        """Return the (n, k) distances from each row to each center, in the clustered units."""
        executor, model = self._load_table(self._get_current_result().model, X)
        with use_thread_pool(self.thread_count):
            return executor.compute_distances(model)

    def predict_memberships(self, X: Any) -> np.ndarray:
        """Return the (n, k) memberships of each row in the clusters of a fuzzy model."""
        model = self._get_current_result().model
        if not model.fuzziness:
            raise UserError(f'only method="fuzzy" has memberships, but the model has method="{model.method}".')
        executor, model = self._load_table(model, X)
        with use_thread_pool(self.thread_count):
            return executor.compute_memberships(model)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative of the rows' weighted sum of squared distances to their centers.

        An outlier contributes the squared outlier radius, and a DBSCAN noise row contributes 0.
        """
        result = self._get_current_result()
        weights = self._create_loader().extract_weights(X) if sample_weight is None else sample_weight
        statistics = self._label_input(result, X, weights).report.cluster_statistics
        radius = 0.0 if result.model.density else result.model.radius
        return -float(
            statistics.squared_error_sums[:-1].sum()
            + (statistics.weight_sums[-1] and statistics.weight_sums[-1] * radius**2)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for `load` and for `mrkmeans predict`. Only a model file is overwritten.

        DBSCAN's core rows go in a sibling directory: `cores` for a model.json, and otherwise `NAME.cores`.
        """
        model_file.save_model_file(self._get_current_result(), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> KMeans:
        """Load a model that `save` or `mrkmeans fit` wrote. The estimator has no `labels_`."""
        result = model_file.load_model_file(path)
        if density := result.model.density:
            files = LOCAL_STORAGE.resolve_glob(directory := str(result.core_points), CORE_FILE_PATTERN)
            result = dataclasses.replace(result, core_points=load_core_points(files, density, directory))
        estimator = cls(**restore_options(result))
        estimator._set_fitted_attributes(*_resolve_input_columns(result))
        return estimator

    @property
    def n_clusters_(self) -> int:
        return np.shape(self.cluster_centers_)[0]

    @property
    def columns_(self) -> np.ndarray:
        """The centers' column names. They are computed on access, because sparse rows may have millions of columns."""
        return np.array(get_center_column_names(self._result), object)

    @property
    def top_terms_(self) -> list[list[str]] | None:
        encoder = self._result.model.encoding.find_encoder(TfIdfEncoder)
        centers: Any = encoder and self._get_current_result().centers
        return encoder.get_top_terms(centers) if encoder else None

    @property
    def _n_features_out(self) -> int:
        """The width of the output of `transform`, from which scikit-learn generates the feature names."""
        return self.n_clusters_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "error" or self.preprocess == "auto" or bool(self.bad_rows)
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags

    def _resolve_fit_options(self) -> tuple[FitOptions, FitResult | None]:
        """Return the validated options, and the saved model that `init` refers to, if any."""
        options = FitOptions(**{field.name: getattr(self, field.name) for field in dataclasses.fields(FitOptions)})
        if not isinstance(options.random_state, numbers.Integral):
            options.random_state = check_random_state(options.random_state).randint(2**31)
        check_fit_options(options)
        estimator_driver.check_estimator_run_options(self)
        check_read_options(self)
        self.check_scikit_options()
        if initial_result := load_initial_model(options, self):
            check_model_columns(self, initial_result)
            options = inherit_model_options(
                options, initial_result, {"method", *find_non_default_options(options, FitOptions)}
            )
            check_fit_options(options)
        elif not options.seeding_method and (
            self.text is not None or to_string_tuple(self.categories) not in ((), ("auto",))
        ):
            raise UserError(
                "with categories or text, init takes a saved model, which includes the categories or terms."
            )
        needs_k = is_required_k_missing(options) or (
            callable(options.init) and options.n_clusters is None and not options.finds_k
        )
        return dataclasses.replace(options, n_clusters=DEFAULT_K) if needs_k else options, initial_result

    def _set_fitted_attributes(self, result: FitResult, input_width: int) -> None:
        self._result, self._missing_at_fit = result, self.missing  # a packed table may have had its own `missing`
        centers: Any = result.centers
        if result.is_sparse:
            centers = centers.scipy_array
            centers = centers.toarray() if math.prod(centers.shape) <= MAX_CENTER_VALUES else centers.copy()
        self.cluster_centers_ = centers if result.is_sparse else centers.copy()
        self.inertia_, self.n_iter_, self.converged_ = result.sse, result.round_count, result.converged
        self.tree_, self.evidence_ = result.tree, result.evidence
        self.medoid_indices_ = np.array([medoid["row"] for medoid in result.medoids]) if result.medoids else None
        density, self.bandwidth_ = result.model.density, result.model.bandwidth
        self.eps_, self.min_rows_ = density and density.eps, density and density.min_rows
        self.core_sample_indices_ = (
            result.core_points.row_indices.copy() if isinstance(result.core_points, Rows) else None
        )
        self.n_features_in_ = input_width
        self.__dict__.pop("feature_names_in_", None)
        if result.input_columns:
            self.feature_names_in_ = np.array(result.input_columns, object)

    def _emit_fit_warnings(self, estimator_fit: estimator_driver.EstimatorFit, requested_k: int | None) -> None:
        """Warn about unclustered columns, an ignored `n_init`, fewer clusters than `requested_k`, and `max_k`."""
        schema = estimator_fit.schema
        reasons = (
            schema.passthrough_reasons
            if schema and schema.text_column is None and not to_string_tuple(self.columns)
            else ()
        )
        if descriptions := [f"{name!r} ({reason})" for name, reason in reasons if reason != "asked"]:
            remedy = "List them in `keep` to suppress this warning, or list the columns to cluster in `columns`."
            warnings.warn(f"These columns were not clustered: {_format_names(descriptions)}. {remedy}", stacklevel=3)
        if estimator_fit.initial_centers is not None and not callable(self.init) and self.n_init not in (1, "auto"):
            message = f"init specifies the initial centers, so the fit ran once instead of n_init={self.n_init}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        k = self.n_clusters_
        if requested_k and k < requested_k:
            message = f"Only {k:,} of the {requested_k:,} clusters were found. There may be too few distinct rows."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        if estimator_fit.result.reached_max_k:
            message = f"Reached max_k: without that limit k would be above {k:,}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _get_current_result(self) -> FitResult:
        """Return the fit result with the current values of `cluster_centers_` and `missing`."""
        check_is_fitted(self, "_result")
        estimator_driver.check_estimator_run_options(self)
        check_read_options(self)
        result = self._result
        if len(result.centers):  # DBSCAN may have found only noise
            result = result.replace_centers(self._create_loader().validate_centers(self.cluster_centers_))
        missing = result.missing_policy if self.missing == self._missing_at_fit else self.missing
        check_number(self, "probes", 1, is_integer=True)
        model = result.model.replace_missing_policy(missing).replace_probe_count(self.probes)
        return dataclasses.replace(result, model=model, missing_policy=missing)

    def _create_loader(self) -> InputLoader:
        read_options = derive_read_options(self, self._result.model.encoding)
        if self.preprocess == "auto" and self.missing == self._missing_at_fit:
            read_options.missing = self._result.missing_policy
        return InputLoader(read_options, self._result, self.n_features_in_)

    def _label_input(self, result: FitResult, X: Any, sample_weight: Any = None) -> LabelArrays:
        executor, model = self._load_table(result.model, X, sample_weight, stacklevel=5)
        with use_thread_pool(self.thread_count):
            return get_fit_procedure(model.method).predict_table(executor, model, result.core_points)

    def _load_table(
        self, model: Model, X: Any, sample_weight: Any = None, stacklevel: int = 4
    ) -> tuple[MemoryExecutor, Model]:
        """Return an executor for the rows of `X`, and `model` with their missing-value policy.

        A packed table stores a missing-value policy, which takes precedence.
        """
        loaded_data = self._create_loader().load_data(X, sample_weight)
        _warn_of_unseen_categories(model, loaded_data.token_counts, stacklevel)
        model = model.replace_missing_policy(loaded_data.missing_policy)
        return estimator_driver.create_prediction_executor(loaded_data, model), model


def _resolve_input_columns(result: FitResult) -> tuple[FitResult, int]:
    """Return `result` with `input_columns` set, and the input's width. Both default to the clustered columns."""
    if is_sparse_vector_model(result):
        return result, len(result.input_columns) or result.centers.shape[1]
    encoding = result.model.encoding
    clustered_columns = (*result.columns, *encoding.categorical_columns, *filter(None, [encoding.text_column]))
    if not result.input_columns and clustered_columns != generate_column_names(len(clustered_columns)):
        result = dataclasses.replace(result, input_columns=clustered_columns)
    return result, len(result.input_columns or clustered_columns)


def _warn_of_unseen_categories(model: Model, token_counts: ColumnTokenFrequencies | None, stacklevel: int) -> None:
    encoder = model.encoding.find_encoder(OneHotEncoder)
    column_counts = zip(encoder.categorical_columns, token_counts.columns) if encoder and token_counts else ()
    if unseen_categories := [
        f"{column.name}={category!r}"
        for column, counts in column_counts
        for category in column.count_unseen_categories(counts)
    ]:
        message = f"Unseen categories are encoded as the training rows' mean: {_format_names(unseen_categories)}."
        warnings.warn(message, stacklevel=stacklevel)


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_WARNING_NAMES]) + f" and {len(names) - MAX_WARNING_NAMES:,} more" * (
        len(names) > MAX_WARNING_NAMES
    )
