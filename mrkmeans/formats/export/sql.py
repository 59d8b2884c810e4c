"""`--format sql`: one SELECT of a table's columns, `cluster` and `distance`, built with sqlglot.

Each step is a lateral join of one row, so its values are computed once and do not appear in the result. Names and
categories enter the query only as sqlglot's identifiers and literals, which it quotes for the dialect.
"""

import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import sqlglot
from sqlglot import exp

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
from mrkmeans.formats.export import DEFAULT_TABLE, EXPORT_MARKER, SQL_DIALECTS, reject_unsupported_features
from mrkmeans.formats.export.category_spellings import get_feature_indices
from mrkmeans.formats.results.fit_result import FitResult

# The maximum k × d. Each value is a term of the query, and engines limit its size.
MAX_SQL_TERMS = 2**16
INPUT_ALIAS = "t"
# The dialects that cannot cast a boolean to a number, and read each number through its text.
TEXT_CAST_DIALECTS = ("postgres", "bigquery")
# The syntax of a step, by dialect. `OFFSET 0` stops PostgreSQL from copying a step's expressions into every use.
LATERAL_VIEW_STEP = "LATERAL VIEW INLINE(ARRAY(STRUCT({values}))) {alias} AS {names}"
STEP_TEMPLATES = {
    "spark": LATERAL_VIEW_STEP,
    "hive": LATERAL_VIEW_STEP,
    "bigquery": "CROSS JOIN UNNEST([STRUCT({named_values})]) AS {alias}",
    "postgres": "CROSS JOIN LATERAL (SELECT {named_values} OFFSET 0) AS {alias}",
}
DEFAULT_STEP_TEMPLATE = "CROSS JOIN LATERAL (SELECT {named_values}) AS {alias}"


class _QueryBuilder:
    def __init__(self, dialect: str) -> None:
        self.dialect = dialect
        self.steps: list[str] = []

    def add_step(self, values: Sequence[Any]) -> list[Any]:
        """Compute `values` in a new step, and return the columns that refer to them."""
        if not values:
            return []
        alias = f"mrkmeans_{len(self.steps)}"
        names, texts = (
            [f"{alias}_{index}" for index in range(len(values))],
            [value.sql(self.dialect) for value in values],
        )
        self.steps.append(
            STEP_TEMPLATES.get(self.dialect, DEFAULT_STEP_TEMPLATE).format(
                alias=alias,
                names=", ".join(names),
                values=",\n  ".join(texts),
                named_values=",\n  ".join(f"{text} AS {name}" for text, name in zip(texts, names)),
            )
        )
        return [exp.column(name, alias) for name in names]

    def read_number(self, column: Any) -> Any:
        if self.dialect not in TEXT_CAST_DIALECTS:
            return exp.cast(column, "double")
        text = exp.cast(column, "text")
        case = (
            exp.case(text)
            .when(exp.Literal.string("true"), _to_double(1))
            .when(exp.Literal.string("false"), _to_double(0))
        )
        return case.else_(exp.cast(text, "double"))


def export_result(result: FitResult, dialect: str = SQL_DIALECTS[0], table: str = DEFAULT_TABLE) -> bytes:
    """Return the query. A row that `predict` would skip or reject gets cluster -1 and a null distance."""
    if dialect not in SQL_DIALECTS:
        raise UserError(f"--dialect must be one of {', '.join(SQL_DIALECTS)}, not {dialect!r}.")
    model, encoding, query = result.model, result.model.encoding, _QueryBuilder(dialect)
    reject_unsupported_features(
        "sql", result, {f"k × features above {MAX_SQL_TERMS:,}": model.centers.size > MAX_SQL_TERMS}
    )
    for name in (*result.columns, *encoding.categorical_columns) if dialect in ("spark", "hive") else ():
        if "${" in name:
            raise UserError(f"{dialect} would substitute a variable in the column name {name!r}. Rename the column.")
    try:
        table_text = exp.to_table(table, dialect=dialect).sql(dialect, comments=False)
    except sqlglot.errors.SqlglotError, ValueError:
        raise UserError(f"--table {table!r} is not a table name in {dialect}. Quote it as in a query.") from None
    columns = _resolve_columns(result.columns, dialect)
    if dates := encoding.find_encoder(DateEncoder):
        reference_date = exp.cast(exp.Literal.string(dates.reference_date), "date")
        columns[-len(dates.columns) :] = [
            exp.DateDiff(this=reference_date.copy(), expression=exp.cast(column, "date"), unit=exp.var("DAY"))
            for column in columns[-len(dates.columns) :]
        ]
    features = query.add_step(list(map(query.read_number, columns)))
    # The comparison is false for NaN and for infinity, in every dialect.
    features = [exp.case().when(exp.Abs(this=value) < _to_double(1e308), value) for value in features]
    if encoding.fill_values is not None:
        features = [
            exp.func("coalesce", value, _to_double(fill)) for value, fill in zip(features, encoding.fill_values)
        ]
    features = query.add_step(features)
    for encoder in encoding.encoders:
        features = query.add_step(_encode_features(encoder, features, query))
    errors = query.add_step(
        [
            _sum_squares([value - _to_double(offset) for value, offset in zip(features, center)])
            for center in model.centers
        ]
    )
    costs = (
        errors
        if model.prices is None
        else query.add_step(list(map(operator.add, errors, map(_to_double, model.prices), strict=True)))
    )
    (min_cost,) = query.add_step(
        [exp.Least(this=costs[0], expressions=costs[1:], ignore_nulls=True) if costs[1:] else costs[0]]
    )
    cluster, error = exp.case(), exp.case()
    if model.radius < math.inf:
        cluster = cluster.when(exp.Sqrt(this=min_cost) > _to_double(model.radius), "-1")
    for index in argsort_rows(model.centers).tolist():  # the order in which `predict` breaks ties
        cluster = cluster.when(costs[index].eq(min_cost), str(index), copy=False)
        error = error.when(costs[index].eq(min_cost), errors[index], copy=False)
    (min_error,) = [min_cost] if model.prices is None else query.add_step([error])
    distance = _convert_distance(encoding.encoders[-1] if encoding.encoders else None, min_error)
    lines = [
        f"-- {EXPORT_MARKER}",
        f"SELECT {INPUT_ALIAS}.*,",
        f"  {cluster.else_('-1').as_('cluster', quoted=dialect != 'snowflake').sql(dialect)},",
        f"  {distance.as_('distance').sql(dialect)}",
        f"FROM {table_text} AS {INPUT_ALIAS}",
        *query.steps,
    ]
    return ("\n".join(lines) + "\n").encode()


def _resolve_columns(names: Sequence[str], dialect: str) -> list[Any]:
    """Return the input's columns. `name[i]` is an element of an array if `name[0]` and `name[1]` are both present."""
    known_names, first_index = set(names), sqlglot.Dialect.get_or_raise(dialect).INDEX_OFFSET

    def resolve_column(name: str) -> Any:
        match = re.fullmatch(r"(?s)(.+)\[(\d+)\]", name)
        if not (match and {f"{match[1]}[0]", f"{match[1]}[1]"} <= known_names):
            return _quote_column(name)
        index = exp.Literal.number(int(match[2]) + first_index)
        return exp.Bracket(this=_quote_column(match[1]), expressions=[index], offset=first_index)

    return list(map(resolve_column, names))


def _quote_column(name: str) -> Any:
    return exp.column(exp.to_identifier(name, quoted=True), INPUT_ALIAS)


def _to_double(value: float) -> Any:
    """Return a literal in exponent notation, without which most engines would make it a decimal."""
    text = repr(abs(float(value)))
    literal = exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)
    return exp.Paren(this=exp.Neg(this=literal)) if value < 0 else literal


def _to_string(text: str) -> Any:
    """Return a literal, split at each `${`, because Spark, Hive and several clients substitute variables in a query."""
    first_part, *other_parts = map(exp.Literal.string, re.split(r"(?<=\$)(?=\{)", text))
    return exp.Concat(expressions=[first_part, *other_parts]) if other_parts else first_part


def _sum_squares(values: Sequence[Any]) -> Any:
    """Return the sum as a balanced tree, because engines limit the depth of an expression."""
    if len(values) == 1:
        return exp.Pow(this=values[0], expression=exp.Literal.number(2))
    halves = _sum_squares(values[: len(values) // 2]), _sum_squares(values[len(values) // 2 :])
    return exp.Paren(this=exp.Add(this=halves[0], expression=halves[1]))


def _divide(numerator: Any, denominator: Any) -> Any:
    return exp.Div(this=exp.Paren(this=numerator), expression=denominator)


def _convert_distance(last_encoder: Encoder | None, squared_distance: Any) -> Any:
    if isinstance(last_encoder, CosineEncoder):
        return squared_distance * _to_double(0.5)
    distance = exp.Sqrt(this=squared_distance)
    if not isinstance(last_encoder, GeoEncoder):
        return distance
    sine = exp.case().when(distance > _to_double(2), _to_double(1)).else_(distance * _to_double(0.5))
    return exp.func("asin", sine) * _to_double(2 * EARTH_RADIUS_KM)


@functools.singledispatch
def _encode_features(encoder: Encoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    """Return the expressions that `encoder` computes from `features`. A row that it drops has null features."""
    raise UserError(f"--format sql cannot express {type(encoder).__name__}. Use `mrkmeans predict`.")


@_encode_features.register
def _encode_log(encoder: LogEncoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    return [
        exp.func("sign", value) * exp.Ln(this=exp.Abs(this=value) + _to_double(1))
        if index in encoder.column_indices
        else value
        for index, value in enumerate(features)
    ]


@_encode_features.register
def _encode_scale(encoder: StandardScaleEncoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    return [
        _divide(value - _to_double(shift), _to_double(scale))
        for value, shift, scale in zip(features, encoder.shift, encoder.scale)
    ]


@_encode_features.register
def _encode_dates(encoder: DateEncoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    return features


@_encode_features.register
def _encode_clip(encoder: ClipEncoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    low, high = _to_double(-encoder.limit), _to_double(encoder.limit)
    return [exp.case().when(value < low, low).when(value > high, high).else_(value) for value in features]


@_encode_features.register
def _encode_one_hot(encoder: OneHotEncoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    columns, cases = encoder.categorical_columns, []
    texts = [exp.Trim(this=exp.cast(_quote_column(column.name), "text")) for column in columns]
    for column, text in zip(
        columns, query.add_step([exp.func("coalesce", text, exp.Literal.string("")) for text in texts])
    ):
        indices, default_index = get_feature_indices(column)
        case = exp.case()
        for index in sorted(set(indices.values())):
            spellings = [_to_string(spelling) for spelling in indices if indices[spelling] == index]
            case = case.when(text.isin(*spellings), str(index), copy=False)
        cases.append(case.else_(str(default_index), copy=False))
    return features + [
        exp.case(index)
        .when(str(feature_index), _to_double(column.weight))
        .when(str(len(column.fractions)), _to_double(fraction * column.weight))
        .else_(_to_double(0))
        for column, index in zip(columns, query.add_step(cases))
        for feature_index, fraction in enumerate(column.fractions)
    ]


@_encode_features.register
def _encode_geo(encoder: GeoEncoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    degrees = features if encoder.is_latitude_first else features[::-1]
    latitude, longitude = query.add_step(
        [
            exp.case().when(value.between(_to_double(minimum), _to_double(maximum)), value * _to_double(math.pi / 180))
            for value, minimum, maximum in zip(degrees, MIN_COORDINATES, MAX_COORDINATES)
        ]
    )
    cosine = exp.func("cos", latitude)
    return [cosine * exp.func("cos", longitude), cosine * exp.func("sin", longitude), exp.func("sin", latitude)]


@_encode_features.register
def _encode_cosine(encoder: CosineEncoder, features: list[Any], query: _QueryBuilder) -> list[Any]:
    (norm,) = query.add_step([exp.func("nullif", exp.Sqrt(this=_sum_squares(features)), _to_double(0))])
    return [_divide(value, norm) for value in features]
