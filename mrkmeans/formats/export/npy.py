"""`--format npy`: the centers as a float64 matrix, for a model in which they alone determine the labels."""

import io
import math

import numpy as np

from mrkmeans.core.encoders.dates import DateEncoder
from mrkmeans.core.encoders.geo import GeoEncoder
from mrkmeans.core.encoders.log_transform import LogEncoder
from mrkmeans.core.encoders.standard_scale import StandardScaleEncoder
from mrkmeans.formats.export import reject_unsupported_features
from mrkmeans.formats.results.fit_result import FitResult


def export_result(result: FitResult) -> bytes:
    """Return the file. A cosine model's centers have unit length, so the nearest one does not depend on a row's."""
    model, encoding = result.model, result.model.encoding
    features = {
        "--dates": encoding.find_encoder(DateEncoder),
        "--log": encoding.find_encoder(LogEncoder),
        "--scale": encoding.find_encoder(StandardScaleEncoder),
        "--categories": encoding.categorical_columns,
        "--metric geo": encoding.find_encoder(GeoEncoder),
        f"--missing {result.missing_policy}": encoding.fill_values is not None,
        "size limits": model.prices is not None,
        "--outliers": model.radius < math.inf,
    }
    reject_unsupported_features("npy", result, features)
    np.save(stream := io.BytesIO(), model.centers)
    return stream.getvalue()
