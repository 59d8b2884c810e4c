"""The size limits of a fit, and the check that they can be met."""

import dataclasses
import math

import numpy as np

from mrkmeans.errors import UserError
from mrkmeans.options.fit import FitOptions
from mrkmeans.record import Record

# Sums of weights within this fraction of a limit are taken to meet it, since they depend on the order of addition.
WEIGHT_RELATIVE_TOLERANCE = 1e-12


@dataclasses.dataclass(frozen=True)
class SizeLimits(Record):
    minima: np.ndarray  # (k,) in rows, or in weight
    maxima: np.ndarray  # (k,) finite

    @classmethod
    def from_options(cls, options: FitOptions, k: int, total: float, max_weight: float | None) -> SizeLimits:
        """Return the limits for `total` rows or, if `max_weight` is set, weight. Raise UserError if none can fit."""
        low, high = options.min_size or 0, min(options.max_size or math.inf, total)
        unit = "rows" if max_weight is None else "in weight"
        if max_weight is None:
            low, high = math.ceil(low), math.floor(high)
        if options.balanced and max_weight is None:
            low, high = total // k, -(-total // k)
        elif options.balanced and max_weight:  # a row cannot be divided, so only this range is always attainable
            low, high = max(total / k - max_weight, 0), total / k + max_weight
        if k * low > total * (1 + WEIGHT_RELATIVE_TOLERANCE):
            raise UserError(
                f"--min-size cannot be met: {k:,} clusters × {low:,.12g} = {k * low:,.12g}, but the input has only "
                f"{total:,.12g} {unit}. Reduce -k or --min-size."
            )
        if k * high < total * (1 - WEIGHT_RELATIVE_TOLERANCE):
            raise UserError(
                f"--max-size cannot be met: {k:,} clusters × {high:,.12g} = {k * high:,.12g}, but the input has "
                f"{total:,.12g} {unit}. Increase -k or --max-size."
            )
        if options.max_size and max_weight and max_weight > options.max_size:
            raise UserError(
                f"--max-size {options.max_size:,.12g} cannot be met: one row has the weight {max_weight:,.12g}."
            )
        return cls(np.full(k, float(low)), np.full(k, float(high)))

    def subtract_sizes(self, sizes: np.ndarray) -> SizeLimits:
        """Return the limits that remain for other rows, once the clusters have `sizes`."""
        return SizeLimits(self.minima - sizes, self.maxima - sizes)

    def shrink_range(self, margin: float, total: float) -> SizeLimits:
        """Return limits that are up to `margin` tighter on each side, and that can still be met by `total`."""
        k, minima = len(self.minima), np.maximum(self.minima, 0)
        return SizeLimits(
            self.minima + (self.minima > 0) * min(margin, (total - minima.sum()) / k / 2),
            self.maxima - min(margin, (self.maxima.sum() - total) / k / 2),
        )

    def compute_violations(self, sizes: np.ndarray, clusters: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return how far `sizes`, which belong to `clusters`, are outside their limits."""
        minima, maxima = self.minima[clusters], self.maxima[clusters]
        violations = np.maximum(minima - sizes, sizes - maxima)
        return np.where(violations > WEIGHT_RELATIVE_TOLERANCE * np.abs(sizes), violations, 0)

    def is_feasible(self, total: float) -> bool:
        """Return True if divisible rows of this `total` size can meet the limits."""
        tolerance = WEIGHT_RELATIVE_TOLERANCE * total
        return bool(
            self.maxima.min() >= 0 and self.minima.clip(0).sum() - tolerance <= total <= self.maxima.sum() + tolerance
        )
