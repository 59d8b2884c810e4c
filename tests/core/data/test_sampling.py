import numpy as np
import pytest

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.sampling import STRATUM_INDEX_OFFSET, Sampler
from tests import reference


@pytest.mark.parametrize("variant", reference.DATA_VARIANTS)
@pytest.mark.parametrize("d", [1, 3, 40])
def test_strata_are_exact_for_rows_on_stratum_boundaries(variant, d):
    points = reference.make_variant(variant, 2000, d)
    pivots = points[::57].astype(float)
    distances = np.sqrt(reference.compute_squared_distances(points, pivots).min(axis=1))
    expected = np.where(distances > 0, np.frexp(distances)[1] + STRATUM_INDEX_OFFSET, 0)
    np.testing.assert_array_equal(Sampler(pivots, 0.1, 0).assign_strata(Rows.from_points(points)).labels, expected)
