"""Acceleration between rounds: extrapolate the centers beyond the means, and reject the step if it is worse.

A round can move a mean only about as far as its frontier cutoff. If a mean has moved farther, the iterations were
truncated, and the next round receives *extrapolated* centers: an estimate of their limit. The estimate uses the
Jacobian of the Lloyd step and *momentum*, the means' shift in the last round.

An extrapolation is evaluated by its pass's exact sums, never by the errors, whose last digits depend on the input
splits. The error of clusters about their means is a constant minus the *objective*, the between-cluster sum of squares
Σ weight × |mean − overall mean|².

When the centers shift by a small Δ, rows near the cluster boundaries are reassigned, and the means shift by JΔ. Lloyd's
algorithm is slow in the directions where JΔ is nearly Δ. Given the Jacobian J, many iterations can be summed without
the rows. This is Newton's method, since I − J is the error's second derivative (Bottou and Bengio, 1995).

J is estimated from the *boundary band*: the rows whose margin is below their cluster's `width`. For such a row x, of
weight w, between centers a and b, let v hold x − a at index a and b − x at index b. With cluster weights W,

    J = W⁻¹ Σ w v vᵀ / (width × (|x − a| + |x − b|))

Mappers emit no rows for this, only one sum of (d + 1)² *moments* for each pair of neighboring centers. The terms are
rounded to integers first, so that the sums do not depend on the order of addition.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.iteration.lloyd import MOMENTUM, compute_margin_cutoffs
from mrkmeans.core.kernels.assignment import Assignment, compute_squared_distances_to_mean, find_second_nearest_centers
from mrkmeans.core.kernels.exact_sums import MEAN_RELATIVE_ERROR, BinnedAccumulator
from mrkmeans.core.kernels.points import compute_norms, match_sparsity, to_dense
from mrkmeans.record import Record

# Extrapolation requires a mean whose shift exceeds this multiple of its cutoff.
MIN_SHIFT_TO_CUTOFF_RATIO = 1.5
# The horizon is the number of iterations that an extrapolation represents. It is multiplied by HORIZON_GROWTH_FACTOR
# after an accepted step, and divided by HORIZON_SHRINK_FACTOR after a rejected one.
INITIAL_HORIZON, MAX_HORIZON, MIN_HORIZON = 10.0, 40.0, 2.0
HORIZON_GROWTH_FACTOR, HORIZON_SHRINK_FACTOR = 1.5, 4
# The fraction of the last shift that is added to a Jacobian extrapolation once the horizon is MAX_HORIZON.
MOMENTUM_AT_MAX_HORIZON = 0.4
# Extrapolation requires the last round's gain to exceed this multiple of the objective's rounding bound.
MIN_GAIN_TO_ROUNDING_RATIO = 100

# The band contains this fraction of the rows, up to MAX_BOUNDARY_BAND_ROWS. A wider band biases J, and fewer rows make
# it noisy.
BOUNDARY_BAND_FRACTION = 0.06
MAX_BOUNDARY_BAND_ROWS = 2**22
# A row is excluded from the band if its margin exceeds this fraction of its cluster's mean distance.
MAX_RELATIVE_BAND_WIDTH = 0.25
# The band is used only if its moments are estimated at MAX_MOMENT_VALUES (32 MB) or fewer, and it has
# MIN_ROWS_PER_UNKNOWN rows for each of the k × d unknowns.
MAX_MOMENT_VALUES = 2**22
MIN_ROWS_PER_UNKNOWN = 20
# A center has about this many neighbors for each column, or all the other centers if those are fewer.
NEIGHBORS_PER_COLUMN = 6
# Terms of about 1 are multiplied by TERM_QUANTIZATION_SCALE and rounded. MAX_QUANTIZED_TERM keeps a sum of
# MAX_BOUNDARY_BAND_ROWS products exact in float64.
TERM_QUANTIZATION_SCALE = 2**8
MAX_QUANTIZED_TERM = 2**15
# The number of products with J in one prediction. The sum of up to 40 iterations is then accurate to several digits.
LANCZOS_STEPS = 24


@dataclasses.dataclass(frozen=True)
class PassObjective:
    """The objective of one pass's clusters. Higher is better."""

    at_means: float  # the between-cluster sum of squares
    at_centers: float  # the same objective for the centers that the pass used
    rounding_bound: float  # a bound on the rounding error of both
    cluster_weights: np.ndarray  # (k,) the divisors of the sums
    lloyd_step: np.ndarray  # (k, d) from the centers to the means

    @classmethod
    def from_sums(cls, sums: np.ndarray, centers: np.ndarray, accumulator: BinnedAccumulator) -> PassObjective:
        means, cluster_weights = accumulator.compute_uncorrected_means(sums, centers)
        if accumulator.is_spherical:  # the error is 2 × (weight − the norm of the sum)
            objective = magnitude = 2 * cluster_weights.sum()
        else:
            offsets = np.sqrt(compute_squared_distances_to_mean(means, cluster_weights))
            objective, magnitude = (
                cluster_weights @ offsets**2,
                cluster_weights @ (offsets * (offsets + compute_norms(means))),
            )
        step = means - centers
        return cls(
            objective,
            objective - cluster_weights @ compute_norms(step) ** 2,
            MEAN_RELATIVE_ERROR * len(centers) ** 0.5 * magnitude,
            cluster_weights,
            step,
        )


@dataclasses.dataclass(frozen=True)
class AccelerationState(Record):
    """The acceleration state that persists between rounds."""

    means: np.ndarray  # (k, d) the last accepted round's result, no worse than any previous centers
    last_shift: np.ndarray  # (k, d) relative to the previous accepted round
    objective_at_means: float  # of that round's pass
    best_objective: float  # the objective of the best centers that a pass has evaluated
    horizon: float = INITIAL_HORIZON
    is_extrapolated: bool = False  # the current centers are extrapolated from `means`

    def should_reject_step(self, objective: PassObjective) -> bool:
        """Return True if the extrapolation did not increase the objective, or left a cluster empty."""
        return self.is_extrapolated and not (
            objective.at_means > self.objective_at_means + objective.rounding_bound and objective.cluster_weights.all()
        )

    def is_new_best(self, objective: PassObjective) -> bool:
        """Return True if the pass's centers are the best so far. Accepting a step only compares its means."""
        return not self.is_extrapolated or objective.at_centers > self.best_objective + objective.rounding_bound

    def reject_step(self) -> AccelerationState:
        return dataclasses.replace(
            self, horizon=max(self.horizon / HORIZON_SHRINK_FACTOR, MIN_HORIZON), is_extrapolated=False
        )

    def accept_step(self, means: np.ndarray, objective: PassObjective) -> AccelerationState:
        horizon = min(self.horizon * HORIZON_GROWTH_FACTOR, MAX_HORIZON) if self.is_extrapolated else self.horizon
        best_objective = objective.at_centers if self.is_new_best(objective) else self.best_objective
        return AccelerationState(means, means - self.means, objective.at_means, best_objective, horizon)

    def extrapolate_centers(
        self,
        round_centers: np.ndarray,
        cutoffs: np.ndarray,
        objective: PassObjective,
        jacobian: Callable[[np.ndarray], np.ndarray] | None,
    ) -> np.ndarray | None:
        """Return centers (k, d) extrapolated along the step from `round_centers` to `means`, or None to skip it."""
        step = self.means - round_centers
        gain = objective.cluster_weights @ compute_norms(step) ** 2
        if (
            not (compute_norms(step) > MIN_SHIFT_TO_CUTOFF_RATIO * cutoffs[:-1]).any()
            or gain <= MIN_GAIN_TO_ROUNDING_RATIO * objective.rounding_bound
        ):
            return None
        target, momentum = self.means, MOMENTUM
        if jacobian:
            target = round_centers + match_sparsity(
                round_centers,
                predict_center_shift(jacobian, to_dense(objective.lloyd_step), objective.cluster_weights, self.horizon),
            )
            momentum = MOMENTUM_AT_MAX_HORIZON * (self.horizon == MAX_HORIZON)
        if np.vdot(target - round_centers, self.last_shift) > 0:  # otherwise the means have reversed direction
            return target + momentum * self.last_shift
        return target if jacobian else None


def estimate_moment_value_count(k: int, d: int) -> int:
    """Estimate the number of values in the moments of all pairs of neighboring centers."""
    return k * min(k - 1, NEIGHBORS_PER_COLUMN * d) // 2 * (d + 1) ** 2


@dataclasses.dataclass(frozen=True)
class BoundaryBand(Record):
    """Terms and moments are stored as `Rows`: `labels` is a pair's lower center index, `row_indices` the higher."""

    widths: np.ndarray  # (k + 1,)
    mean_weight: float

    @classmethod
    def from_assignment(
        cls, assignment: Assignment, centers: np.ndarray, population_size: int, mean_weight: float
    ) -> BoundaryBand | None:
        """Build the band from a sample's `assignment`. Return None if J would be too large or too noisy."""
        (k, d), fraction = centers.shape, min(BOUNDARY_BAND_FRACTION, MAX_BOUNDARY_BAND_ROWS / population_size)
        if (
            estimate_moment_value_count(k, d) > MAX_MOMENT_VALUES
            or fraction * population_size < MIN_ROWS_PER_UNKNOWN * k * d
        ):
            return None
        mean_distances = np.bincount(assignment.labels, assignment.nearest_distances, k) / np.maximum(
            np.bincount(assignment.labels, minlength=k), 1
        )
        widths = np.minimum(
            compute_margin_cutoffs(assignment, mean_distances, fraction),
            MAX_RELATIVE_BAND_WIDTH * np.append(mean_distances, 0),
        )
        return cls(np.where(widths > 0, widths, -1), mean_weight)

    def compute_moment_terms(self, rows: Rows, centers: np.ndarray) -> Rows:
        """Return, for each labeled band row, the weighted term (offset from the pair's midpoint ÷ its distance, 1)."""
        second_labels = find_second_nearest_centers(rows.points, centers, rows.labels)
        lower_labels, higher_labels = np.minimum(rows.labels, second_labels), np.maximum(rows.labels, second_labels)
        points, centers = to_dense(rows.points), to_dense(centers)
        lower_offsets, higher_offsets = points - centers[lower_labels], points - centers[higher_labels]
        center_distances = compute_norms(centers[higher_labels] - centers[lower_labels])
        with np.errstate(all="ignore"):  # equal centers have no boundary, and their terms become 0
            term_weights = (
                center_distances
                / (compute_norms(lower_offsets) + compute_norms(higher_offsets))
                * self._sum_pair_widths(lower_labels, higher_labels)
                / self.widths[rows.labels]
            )
            terms = np.column_stack(
                ((lower_offsets + higher_offsets) / (2 * center_distances[:, None]), np.ones(len(rows)))
            )
            terms *= TERM_QUANTIZATION_SCALE * np.sqrt(rows.apply_weights(term_weights) / self.mean_weight)[:, None]
        return Rows(
            higher_labels,
            np.nan_to_num(terms, copy=False).round().clip(-MAX_QUANTIZED_TERM, MAX_QUANTIZED_TERM),
            None,
            lower_labels,
        )

    def build_jacobian_operator(self, moments: Rows, centers: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that maps a shift Δ (k, d) to W J Δ."""
        (k, d), lower_labels, higher_labels, centers = (
            centers.shape,
            moments.labels,
            moments.row_indices,
            to_dense(centers),
        )
        half_axes = (centers[higher_labels] - centers[lower_labels]) / 2
        center_distances = 2 * compute_norms(half_axes)
        half_axes /= np.where(center_distances > 0, center_distances, 1)[:, None]
        scales = (
            self.mean_weight
            * center_distances
            / np.maximum(self._sum_pair_widths(lower_labels, higher_labels), np.finfo(float).tiny)
            / TERM_QUANTIZATION_SCALE**2
        )
        matrices = moments.points.reshape(-1, d + 1, d + 1)

        def apply_jacobian(shifts: np.ndarray) -> np.ndarray:
            axial_shifts = np.einsum("pj,pj->p", half_axes, shifts[lower_labels] + shifts[higher_labels])
            pair_products = np.einsum(
                "pij,pj->pi", matrices, np.column_stack((shifts[lower_labels] - shifts[higher_labels], axial_shifts))
            )
            pair_products *= scales[:, None]
            weighted_mean_shifts = np.zeros((k, d))
            np.add.at(weighted_mean_shifts, lower_labels, half_axes * pair_products[:, d:] + pair_products[:, :d])
            np.add.at(weighted_mean_shifts, higher_labels, half_axes * pair_products[:, d:] - pair_products[:, :d])
            return weighted_mean_shifts

        return apply_jacobian

    def _sum_pair_widths(self, lower_labels: np.ndarray, higher_labels: np.ndarray) -> np.ndarray:
        return np.maximum(self.widths[lower_labels], 0) + np.maximum(self.widths[higher_labels], 0)


def accumulate_pair_moments(terms: Rows | None, moments: Rows | None) -> Rows | None:
    """Return one sum of moments for each pair, sorted by pair, from `terms` and the partial sums `moments`."""
    parts = [moments] if moments else []
    if terms:
        terms, starts = _sort_by_center_pair(terms)
        sums = [(pair_terms.T @ pair_terms).ravel() for pair_terms in np.split(terms.points, starts[1:])]
        parts.append(terms.take(starts).replace_points(np.array(sums)))
    if not parts:
        return None
    moments, starts = _sort_by_center_pair(Rows.concatenate(parts))
    return moments.take(starts).replace_points(np.add.reduceat(moments.points, starts))


def predict_center_shift(
    apply_jacobian: Callable[[np.ndarray], np.ndarray],
    step: np.ndarray,
    cluster_weights: np.ndarray,
    iteration_count: float,
) -> np.ndarray:
    """Predict the centers' shift (k, d) over about `iteration_count` iterations, the first of which is `step`.

    The shift is (1 + J + J² + …) step. The Lanczos method gives J's dominant eigenvectors and eigenvalues λ, and each
    direction moves (1 − e^(−γ × iteration_count)) / γ steps, where γ = 1 − λ. An eigenvalue above 1 is clamped to 1,
    since it may be noise.

    `apply_jacobian` is from `BoundaryBand.build_jacobian_operator`, and `cluster_weights` (k,) is W.
    """
    sqrt_weights = np.sqrt(cluster_weights)[:, None]  # in these units J is symmetric
    scaled_step = (step * sqrt_weights).ravel()
    step_norm = np.linalg.norm(scaled_step)
    basis, products = [scaled_step / step_norm], []
    for _ in range(min(LANCZOS_STEPS, scaled_step.size)):
        products.append((apply_jacobian(basis[-1].reshape(step.shape) / sqrt_weights) / sqrt_weights).ravel())
        basis_matrix, residual = np.array(basis), products[-1]
        for _ in range(2):  # orthogonalize twice for numerical stability
            residual = residual - basis_matrix @ residual @ basis_matrix
        if not (residual_norm := np.linalg.norm(residual)) > 1e-9:
            break
        basis.append(residual / residual_norm)
    eigenvalues, eigenvectors = np.linalg.eigh(basis_matrix @ np.array(products).T)
    rates = np.maximum(1 - eigenvalues, 1e-9)
    step_multipliers = -np.expm1(-rates * iteration_count) / rates
    return (step_norm * (eigenvectors @ (step_multipliers * eigenvectors[0])) @ basis_matrix).reshape(
        step.shape
    ) / sqrt_weights


def _sort_by_center_pair(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Return `rows` sorted by center pair, and the index at which each pair starts."""
    keys = rows.labels * (int(rows.row_indices.max()) + 1) + rows.row_indices
    order = keys.argsort()
    return rows.take(order), np.flatnonzero(np.diff(keys[order], prepend=-1))
