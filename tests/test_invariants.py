"""Randomized combinations of data and options, checked against the documented invariants.

For a longer run, set MRKMEANS_CASES to the number of cases.
"""

import json
import os

import numpy as np
import pytest

from mrkmeans import KMeans
from tests import reference

CASE_COUNT = int(os.environ.get("MRKMEANS_CASES", 400))
# Jobs are much slower than the same phases in memory, so only every JOB_CASE_INTERVAL-th case also runs as jobs.
JOB_CASE_INTERVAL = 12
FLAGS = {"n_clusters": "-k", "random_state": "--seed", "split_above": "--lambda"}

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning"), pytest.mark.filterwarnings("ignore::UserWarning")]


class RandomCase:
    """A random table with well-defined clusters, and random options to fit it with."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        n, d, cluster_count = (
            self.choose_value(12, 60, 200, 700),
            self.choose_value(1, 2, 2, 3, 8),
            int(rng.integers(1, 7)),
        )
        n = 9000 if self.draw_bool(0.02) else n  # large enough for seeding to start on a subsample
        self.values = self._generate_values(n, d, cluster_count)
        self.weights = self._generate_weights(n) if self.draw_bool(0.4) else None
        self.options = self._generate_options(
            min(max(cluster_count + self.choose_value(-2, -1, 0, 0, 1, 4), 1), n // 3), seed
        )
        if self.draw_bool(0.25):
            self.options["missing"] = self.choose_value("skip", "mean")
            is_missing = rng.random((n, d)) < 0.1 / d
            is_missing[: n // 2] = False
            self.values[is_missing] = np.nan
        if self.options.get("init") == "explicit":
            self.options["init"] = self.values[
                rng.integers(n // 2, size=self.options["n_clusters"])
            ] + self.choose_value(0, 0.3)

    def choose_value(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw_bool(self, probability):
        return self.rng.random() < probability

    def _generate_values(self, n, d, cluster_count):
        rng, spread = self.rng, self.choose_value(2, 10, 40)
        values = rng.uniform(-spread, spread, (cluster_count, d))[
            rng.integers(cluster_count, size=n)
        ] + rng.standard_normal((n, d))
        distribution = self.choose_value(
            "normal", "normal", "noisy", "skewed", "rounded", "mostly constant", "few distinct", "offset", "sentinel"
        )
        if distribution == "noisy":
            values[::20] = rng.uniform(-200, 200, values[::20].shape)
        elif distribution == "skewed":
            values = np.exp(values / spread * 3)
        elif distribution == "rounded":
            values = (values / spread * 2).round() + 0.5
        elif distribution == "mostly constant":
            values = np.where(rng.random((n, 1)) < 0.85, 1.0, values.round() + 0.5)
        elif distribution == "few distinct":
            values = values[rng.integers(cluster_count + 1, size=n)]
        elif distribution == "offset":
            values += 1e6
        elif distribution == "sentinel":
            values[:: n // 3, 0] = 1e30
        values[1] += 1  # scaling would turn a table of equal rows into zeros, which cosine rejects
        return values

    def _generate_weights(self, n):
        rng = self.rng
        return self.choose_value(
            rng.lognormal(0, 1, n),
            np.where(np.arange(n) % 5 == 4, 0, rng.integers(1, 4, n)).astype(float),
            np.where(rng.random(n) < 0.1, 1e-30, 1.0),
            rng.lognormal(0, 1, n) * self.choose_value(1e-40, 1e40),
        )

    def _generate_options(self, k, seed):
        method = self.choose_value(
            "means", "means", "means", "medoids", "medoids", "fuzzy", "fuzzy", "auto", "bisecting"
        )
        init = self.choose_value("breathing", "breathing", "k-means++", "random", "canopy", "explicit")
        options = {"n_clusters": k, "method": method, "init": init, "random_state": seed}
        if method == "auto":
            options = {"n_clusters": "auto", "k0": self.choose_value(1, k), "random_state": seed}
        if method == "bisecting":
            options = {"method": method, "split_above": 3.0, "max_k": 12, "random_state": seed}
        optional_values = {"scale": (0.3, "standard"), "sample_rows": (0.4, self.choose_value(5, 40, 150))}
        optional_values |= {"max_rounds": (0.1, self.choose_value(1, 2, 5)), "tol": (0.08, 0.01)}
        if method == "fuzzy":
            optional_values["fuzziness"] = 0.5, self.choose_value(1.2, 3.0)
        else:
            optional_values["outliers"] = 0.4, self.choose_value("auto", 0.02, 0.1, 0.3)
        if method not in ("medoids", "fuzzy"):
            optional_values |= self.choose_value(
                {"plain": (0.5, True)}, {"frontier_rows": (0.7, self.choose_value(1, 8, 50))}
            )
            optional_values["metric"] = 0.2 * (self.values.shape[1] > 1 and init != "explicit"), "cosine"
        return options | {
            name: value for name, (probability, value) in optional_values.items() if self.draw_bool(probability)
        }


class ModelChecker:
    """Checks a saved model and its labels against the rows as the reference implementation encodes them."""

    def __init__(self, case, model, labels):
        self.case, self.options, self.model = case, case.options, model
        values = case.values
        weights = np.ones(len(values)) if case.weights is None else case.weights
        self.is_cosine = model["metric"] == "cosine"
        if model["missing"] == "mean":
            means = [
                reference.compute_mean(column[~np.isnan(column), None], weights[~np.isnan(column)])[0]
                for column in values.T
            ]
            np.testing.assert_allclose(model["fill"], means, rtol=1e-9, atol=1e-12)
            values = np.where(np.isnan(values), model["fill"], values)
        self.is_used = ~np.isnan(values).any(axis=1)
        points, self.centers = values, np.array(model["centers"])
        if "scale" in self.options:
            self._check_scaling(values[self.is_used], weights[self.is_used])
            points, self.centers = (values - model["shift"]) / model["scale"], np.array(model["scaled_centers"])
        if self.is_cosine:
            norms = np.linalg.norm(points, axis=1)
            self.is_used &= norms > 0
            points = points / np.where(norms > 0, norms, 1)[:, None]
        assert (labels[~self.is_used] == -1).all() and model["skipped"] == (~self.is_used).sum()
        self.points, self.weights, self.labels = points[self.is_used], weights[self.is_used], labels[self.is_used]
        self.distance_matrix = np.sqrt(reference.compute_squared_distances(self.points, self.centers))
        self.distances, self.is_inlier = self.distance_matrix.min(axis=1), self.labels >= 0
        # The error that rounding of the centers can add to a distance.
        self.tolerance = 1e-14 * np.abs(self.points[np.abs(self.points) < 1e20]).max(initial=1)

    def _check_scaling(self, values, weights):
        model, mean = self.model, reference.compute_mean(values, weights)
        standard_deviations = np.sqrt(reference.compute_mean(np.square(values - mean), weights))
        is_varying = standard_deviations > 1e-9 * np.abs(values).max(axis=0)
        np.testing.assert_allclose(model["shift"], mean, rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(np.array(model["scale"])[is_varying], standard_deviations[is_varying], rtol=1e-6)
        unscaled_centers = np.array(model["scaled_centers"]) * model["scale"] + model["shift"]
        assert (np.abs(model["centers"] - unscaled_centers) <= 1e-12 * np.abs(values).max(axis=0)).all()

    def check_labels(self):
        """Check that the labels and statistics match the saved centers, also after an early stop."""
        model, is_inlier, radius = self.model, self.is_inlier, self.model.get("radius", np.inf)
        assigned_distances = self.distance_matrix[is_inlier, self.labels[is_inlier]]
        assert (assigned_distances <= self.distances[is_inlier] * (1 + 1e-12) + self.tolerance).all()
        assert (assigned_distances <= radius + self.tolerance).all() and (
            self.distances[~is_inlier] >= radius - self.tolerance
        ).all()
        assert np.bincount(self.labels[is_inlier], minlength=len(self.centers)).tolist() == model["sizes"]
        assert model["outliers"] == (~is_inlier).sum()
        for name, power in ("cost", 1), ("sse", 2):
            allowed_error = self.tolerance**power * self.weights.sum()
            assert model[name] == pytest.approx(
                assigned_distances**power @ self.weights[is_inlier], rel=1e-9, abs=allowed_error
            )
        if isinstance(self.options.get("init", ""), str):
            assert model["sizes"] == sorted(model["sizes"], reverse=True)

    def check_rounds(self):
        model, options = self.model, self.options
        assert len(model["errors"]) == model["rounds"]
        if not {"tol", "max_rounds"} & options.keys():
            assert model["converged"] or (model["method"] == "fuzzy" and model["rounds"] == 1000)
        if "tree" not in model:
            assert model["rounds"] <= options.get("max_rounds", 1000)
            power = 1 if model["method"] == "medoids" else 2
            reference.assert_non_increasing(model["errors"], self.tolerance**power * self.weights.sum())

    def check_cluster_count(self):
        """Check that there are k clusters, unless there are fewer distinct points."""
        if self.model["converged"] and "tree" not in self.model:
            points = self.points[self.weights > 0]
            distinct_count = len(np.unique(points.round(12) if self.is_cosine else points, axis=0))
            assert min(self.options["n_clusters"], distinct_count) <= len(self.centers) <= self.options["n_clusters"]
            assert self.model["method"] == "fuzzy" or min(self.model["sizes"]) > 0

    def check_outlier_fraction(self):
        """Check that the excluded fraction equals `outliers`, up to ties and the weight of two rows."""
        fraction, is_fully_sampled = (
            self.options.get("outliers"),
            self.options.get("sample_rows", np.inf) >= len(self.is_used),
        )
        if isinstance(fraction, float) and is_fully_sampled:
            weight_fractions = self.weights / self.weights.sum()
            max_inlier_distance = self.distances[self.is_inlier & (weight_fractions > 0)].max()
            tied_fraction = weight_fractions[
                np.isclose(self.distances, max_inlier_distance, rtol=1e-9, atol=self.tolerance)
            ].sum()
            is_exact = self.case.weights is None and len(np.unique(self.distances)) == len(self.distances)
            allowed_error = 1e-9 if is_exact else 2 * max(weight_fractions.max(), tied_fraction)
            assert (
                fraction - tied_fraction - allowed_error
                < weight_fractions[~self.is_inlier].sum()
                <= fraction + allowed_error
            )

    def check_means(self):
        for cluster, center in enumerate(self.centers):
            is_member = (self.labels == cluster) & (self.weights > 0)
            mean = reference.compute_mean(self.points[is_member], self.weights[is_member])
            if self.is_cosine:  # a mean near zero has no well-defined direction
                center = center * np.linalg.norm(mean)
            assert (np.abs(center - mean) <= 1e-12 * np.abs(self.points[is_member]).max(axis=0) + self.tolerance).all()

    def check_medoids(self):
        """Check that each medoid is a row, and costs no more than the cluster member nearest to the mean."""
        row_indices = np.cumsum(self.is_used)[[medoid["row"] for medoid in self.model["medoids"]]] - 1
        np.testing.assert_array_equal(self.centers, self.points[row_indices])
        assert len(set(row_indices)) == len(row_indices)
        for cluster in range(len(self.centers)) if self.model["converged"] else ():
            is_member = (self.labels == cluster) & (self.weights > 0)
            members, weights = self.points[is_member], self.weights[is_member]
            squared_distances = reference.compute_squared_distances(
                members, [reference.compute_mean(members, weights)]
            )[:, 0]
            costs = weights @ np.sqrt(
                reference.compute_squared_distances(
                    members, members[squared_distances <= squared_distances.min() * (1 + 1e-9)]
                )
            )
            assert weights @ self.distance_matrix[is_member, cluster] <= costs.max() * (1 + 1e-9)

    def check_fuzzy(self):
        """Check that another c-means step moves no center by more than 10⁻⁶ of the RMS distance."""
        fuzzy_weights = (
            reference.compute_memberships(self.points, self.centers, self.model["fuzziness"]) ** self.model["fuzziness"]
        )
        fuzzy_weights *= self.weights[:, None]
        rms_distance = np.sqrt((fuzzy_weights * self.distance_matrix**2).sum() / fuzzy_weights.sum())
        for center, center_weights in zip(self.centers, fuzzy_weights.T):
            if center_weights.any():
                displacement = np.maximum(
                    np.abs(reference.compute_mean(self.points - center, center_weights)) - np.abs(np.spacing(center)), 0
                )
                assert np.linalg.norm(displacement) <= 1.01e-6 * rms_distance + self.tolerance


def build_fit_arguments(case, write_table):
    names = [f"c{column}" for column in range(case.values.shape[1])]
    arguments = ["--columns", ",".join(names)]
    if case.weights is None:
        arguments.append(write_table(case.values))
    else:
        arguments += [write_table(np.c_[case.values, case.weights], ",".join([*names, "w"])), "--weight", "w"]
    for name, value in case.options.items():
        arguments.append(FLAGS.get(name, "--" + name.replace("_", "-")))
        if value is not True:
            arguments.append(write_table(value) if isinstance(value, np.ndarray) else value)
    return arguments


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_random_case_satisfies_invariants(seed, tmp_path, run_cli, write_table):
    case = RandomCase(seed)
    fitted_model = KMeans(**case.options).fit(case.values, sample_weight=case.weights)
    fitted_model.save(tmp_path / "model.json")
    model = json.loads((tmp_path / "model.json").read_text())
    checker = ModelChecker(case, model, fitted_model.labels_)
    checker.check_labels()
    checker.check_rounds()
    checker.check_cluster_count()
    checker.check_outlier_fraction()
    if model["method"] == "medoids":
        checker.check_medoids()
    elif model["converged"]:
        (checker.check_fuzzy if model["method"] == "fuzzy" else checker.check_means)()
    np.testing.assert_array_equal(KMeans.load(tmp_path).predict(case.values), fitted_model.labels_)

    has_empty_line = np.isnan(case.values).all(axis=1).any()  # a file reader skips an empty line
    if seed % JOB_CASE_INTERVAL == 0 and model["rounds"] < 30 and not has_empty_line:
        result = run_cli(
            "fit",
            *build_fit_arguments(case, write_table),
            "--splits",
            case.choose_value(1, 3),
            "--num-cores",
            case.choose_value(1, 2),
        )
        assert result.read_column("row") == [str(row) for row in range(len(case.values))]
        assert ("cluster hold only" in result.stdout) == (
            model["converged"] and len(model["sizes"]) < get_requested_k(case)
        )
        if model["method"] == "fuzzy":  # its sums are order-dependent, so the last digits depend on the splits
            checker = ModelChecker(case, result.model, result.labels)
            checker.check_labels()
        else:
            assert (result.model["centers"], result.labels.tolist()) == (
                model["centers"],
                fitted_model.labels_.tolist(),
            )
        distances = np.array(result.read_column("distance"))[checker.is_used].astype(float)
        expected = checker.distances**2 / 2 if checker.is_cosine else checker.distances
        np.testing.assert_allclose(distances, expected, rtol=1e-9, atol=checker.tolerance)


def get_requested_k(case):
    k = case.options.get("n_clusters")
    return k if isinstance(k, int) else 0
