"""`--format onnx`: a graph from the input columns to `cluster` and `distance`.

The inputs are `values`, doubles of shape (n, numeric columns) with NaN for a missing value, and `categories`, strings
of shape (n, categorical columns). Each exists only if it has columns, and the metadata lists their names.
"""

import functools
import json
import math
from typing import Any

import numpy as np

from mrkmeans.core.encoders.clip import ClipEncoder
from mrkmeans.core.encoders.cosine import CosineEncoder
from mrkmeans.core.encoders.dates import DateEncoder
from mrkmeans.core.encoders.encoder import Encoder
from mrkmeans.core.encoders.geo import EARTH_RADIUS_KM, MAX_COORDINATES, MIN_COORDINATES, GeoEncoder
from mrkmeans.core.encoders.log_transform import LogEncoder
from mrkmeans.core.encoders.one_hot import OneHotEncoder
from mrkmeans.core.encoders.standard_scale import StandardScaleEncoder
from mrkmeans.core.kernels.points import argsort_rows
from mrkmeans.errors import UserError
from mrkmeans.formats.export import EXPORT_MARKER, reject_unsupported_features
from mrkmeans.formats.export.category_spellings import get_feature_indices
from mrkmeans.formats.results.fit_result import FitResult

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError:
    raise UserError("--format onnx requires the onnx package. Run: pip install onnx") from None

OPSET_VERSIONS = {"": 17, "ai.onnx.ml": 2}
IR_VERSION = 8
# A graph holds two copies of the centers, and must be smaller than 2 GB.
MAX_ONNX_CENTER_VALUES = 2**26


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input is a name, or the value of a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def sum_squares(self, matrix: str) -> str:
        """Return (n, 1) the squared norm of each row."""
        return self.add_node("ReduceSum", self.add_node("Mul", matrix, matrix), [1])

    def _add_constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def export_result(result: FitResult) -> bytes:
    """Return the model. A row that `predict` would skip or reject gets cluster -1 and a distance of NaN."""
    model, encoding, graph = result.model, result.model.encoding, _GraphBuilder()
    unsupported_features = {
        "--dates": encoding.find_encoder(DateEncoder),
        f"k × features above {MAX_ONNX_CENTER_VALUES:,}": model.centers.size > MAX_ONNX_CENTER_VALUES,
    }
    reject_unsupported_features("onnx", result, unsupported_features)
    add_node, features = graph.add_node, ""
    if result.columns:
        is_finite = add_node("Less", add_node("Abs", "values"), math.inf)
        features = add_node(
            "Where", is_finite, "values", math.nan if encoding.fill_values is None else encoding.fill_values
        )
    for encoder in encoding.encoders:
        features = _encode_features(encoder, features, graph, len(result.columns))
    # The first of several nearest centers wins, so they are in the order in which `predict` breaks ties.
    order, origin = argsort_rows(model.centers), np.median(model.centers, axis=0)
    centers, features = model.centers[order] - origin, add_node("Sub", features, origin)
    prices = 0 if model.prices is None else model.prices[order]
    scores = add_node("Add", add_node("MatMul", features, -2 * centers.T), np.square(centers).sum(axis=1) + prices)
    nearest = add_node("ArgMin", scores, axis=1, keepdims=0)
    errors = add_node(
        "Squeeze", graph.sum_squares(add_node("Sub", features, add_node("Gather", centers, nearest))), [1]
    )
    is_inlier = add_node("LessOrEqual", add_node("Sqrt", errors), model.radius)  # false for NaN
    add_node("Where", is_inlier, add_node("Gather", order.astype(np.int64), nearest), -1, output="cluster")
    distances = _convert_distances(encoding.encoders[-1] if encoding.encoders else None, errors, graph)
    add_node("Identity", distances, output="distance")

    inputs = {
        "values": (TensorProto.DOUBLE, result.columns),
        "categories": (TensorProto.STRING, encoding.categorical_columns),
    }
    outputs = {"cluster": TensorProto.INT64, "distance": TensorProto.DOUBLE}
    onnx_graph = helper.make_graph(
        graph.nodes,
        "kmeans",
        [
            helper.make_tensor_value_info(name, dtype, ["n", len(names)])
            for name, (dtype, names) in inputs.items()
            if names
        ],
        [helper.make_tensor_value_info(name, dtype, ["n"]) for name, dtype in outputs.items()],
        graph.constants,
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in OPSET_VERSIONS.items()]
    onnx_model = helper.make_model(onnx_graph, producer_name=EXPORT_MARKER, opset_imports=opsets, ir_version=IR_VERSION)
    helper.set_model_props(onnx_model, {name: json.dumps(names) for name, (_, names) in inputs.items()})
    return onnx_model.SerializeToString()


def _convert_distances(last_encoder: Encoder | None, squared_distances: str, graph: _GraphBuilder) -> str:
    add_node = graph.add_node
    if isinstance(last_encoder, CosineEncoder):
        return add_node("Mul", squared_distances, 0.5)
    distances = add_node("Sqrt", squared_distances)
    if not isinstance(last_encoder, GeoEncoder):
        return distances
    # ONNX Runtime has Asin only for float32.
    sines = add_node("Cast", add_node("Mul", distances, 0.5), to=TensorProto.FLOAT)
    return add_node("Mul", add_node("Cast", add_node("Asin", sines), to=TensorProto.DOUBLE), 2 * EARTH_RADIUS_KM)


@functools.singledispatch
def _encode_features(encoder: Encoder, features: str, graph: _GraphBuilder, column_count: int) -> str:
    """Return the matrix that `encoder` computes from `features`. A row that it drops contains NaN."""
    raise UserError(f"--format onnx cannot express {type(encoder).__name__}. Use `mrkmeans predict`.")


@_encode_features.register
def _encode_log(encoder: LogEncoder, features: str, graph: _GraphBuilder, column_count: int) -> str:
    add_node = graph.add_node
    logarithms = add_node(
        "Mul", add_node("Sign", features), add_node("Log", add_node("Add", add_node("Abs", features), 1.0))
    )
    return add_node("Where", np.isin(np.arange(column_count), encoder.column_indices), logarithms, features)


@_encode_features.register
def _encode_scale(encoder: StandardScaleEncoder, features: str, graph: _GraphBuilder, column_count: int) -> str:
    return graph.add_node("Div", graph.add_node("Sub", features, encoder.shift), encoder.scale)


@_encode_features.register
def _encode_clip(encoder: ClipEncoder, features: str, graph: _GraphBuilder, column_count: int) -> str:
    add_node = graph.add_node  # unlike Clip, Where preserves NaN in every runtime
    is_extreme = add_node("Greater", add_node("Abs", features), encoder.limit)
    return add_node("Where", is_extreme, add_node("Mul", add_node("Sign", features), encoder.limit), features)


@_encode_features.register
def _encode_one_hot(encoder: OneHotEncoder, features: str, graph: _GraphBuilder, column_count: int) -> str:
    blocks = [features] if column_count else []
    for column_index, column in enumerate(encoder.categorical_columns):
        indices, default_index = get_feature_indices(column)
        feature_indices = graph.add_node(
            "LabelEncoder",
            graph.add_node("Gather", "categories", column_index, axis=1),
            domain="ai.onnx.ml",
            keys_strings=list(indices),
            values_int64s=list(indices.values()),
            default_int64=default_index,
        )
        blocks.append(graph.add_node("Gather", column.lookup_table, feature_indices))
    return graph.add_node("Concat", *blocks, axis=1)


@_encode_features.register
def _encode_geo(encoder: GeoEncoder, features: str, graph: _GraphBuilder, column_count: int) -> str:
    add_node = graph.add_node
    degrees = add_node("Gather", features, [0, 1] if encoder.is_latitude_first else [1, 0], axis=1)
    minima, maxima = np.array([MIN_COORDINATES, MAX_COORDINATES], float)
    is_valid = add_node("And", add_node("GreaterOrEqual", degrees, minima), add_node("LessOrEqual", degrees, maxima))
    radians = add_node("Mul", add_node("Where", is_valid, degrees, math.nan), math.pi / 180)
    # The factors (cos lat, cos lat, sin lat) and (cos lon, sin lon, 1), with each cosine as a shifted sine.
    latitude_factors, longitude_factors = (
        add_node(
            "Sin",
            add_node("Add", add_node("MatMul", radians, np.array(selector, float)), np.array(phases) * math.pi / 2),
        )
        for selector, phases in (([[1, 1, 1], [0, 0, 0]], [1, 1, 0]), ([[0, 0, 0], [1, 1, 0]], [1, 0, 1]))
    )
    return add_node("Mul", latitude_factors, longitude_factors)


@_encode_features.register
def _encode_cosine(encoder: CosineEncoder, features: str, graph: _GraphBuilder, column_count: int) -> str:
    return graph.add_node("Div", features, graph.add_node("Sqrt", graph.sum_squares(features)))
