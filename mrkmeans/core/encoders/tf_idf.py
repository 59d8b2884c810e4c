"""`--text COLUMN`: a feature for each term of a bounded vocabulary.

feature = (1 + ln(its count in the document)) × (1 + ln((1 + documents) ÷ (1 + documents that contain it)))
"""

import dataclasses
import functools
import re
from typing import Any

import numpy as np

from mrkmeans.core.data.rows import Rows
from mrkmeans.core.data.table_statistics import TableStatistics
from mrkmeans.core.encoders.encoder import Encoder, EncodingRequest, ModelFields
from mrkmeans.core.text.tokens import ColumnTokenFrequencies, StringArray, TokenIndex
from mrkmeans.errors import UserError
lazy from mrkmeans.core.sparse.csr_matrix import CsrMatrix

# The vocabulary has at most this many terms, the most frequent ones.
MAX_VOCABULARY_SIZE = 2**16
# A term that occurs in only one document adds nothing to the similarity of any two.
MIN_DOCUMENT_FREQUENCY = 2
TOP_TERM_COUNT = 10
# Far above any fitted value, and low enough that squared weights cannot overflow.
MAX_IDF = 1e6
# A term with this many consecutive digits may be a phone, card or account number, which the model must not store.
NUMERIC_IDENTIFIER_PATTERN = re.compile(r"\d{6}")
# English stop words. Those of other languages are only down-weighted by their low IDF.
STOP_WORDS = frozenset(
    """about above after again against all also am an and any are aren as at be because been before being below between
    both but by can cannot could couldn did didn do does doesn doing don down during each either else few for from had
    hadn has hasn have haven having he her here hers herself him himself his how if in into is isn it its itself just ll
    may me might more most must my myself neither no nor not of off on once only onto or other our ours ourselves out
    over own re same shall she should shouldn so some such than that the their theirs them themselves then there these
    they this those through to too under until up upon us ve very was wasn we were weren what when where whether which
    while who whom whose why will with within without would wouldn you your yours yourself yourselves""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class TfIdfEncoder(Encoder):
    min_model_format = 2
    supports_sparse = True

    column: str
    terms: tuple[str, ...]  # sorted by hash, as a document's terms are, so that encoding need not sort
    idf: np.ndarray  # one for each term

    @classmethod
    def is_requested(cls, request: EncodingRequest) -> bool:
        return request.text_column is not None

    @classmethod
    def from_statistics(
        cls, request: EncodingRequest, statistics: TableStatistics, previous_encoders: tuple[Encoder, ...]
    ) -> TfIdfEncoder:
        assert request.text_column is not None
        (counts,) = statistics.get_aggregate(ColumnTokenFrequencies).columns
        frequency_by_term = counts.get_most_common(MAX_VOCABULARY_SIZE + len(STOP_WORDS), MIN_DOCUMENT_FREQUENCY)
        terms = [
            term for term in frequency_by_term if term not in STOP_WORDS and not NUMERIC_IDENTIFIER_PATTERN.search(term)
        ]
        terms = terms[:MAX_VOCABULARY_SIZE]
        terms = [terms[i] for i in StringArray.from_strings(terms).compute_hashes().argsort()]
        if not terms:
            raise UserError(
                f"no term other than stop words occurs in two documents of {request.text_column!r}, "
                "so the vocabulary is empty. Pass a column of longer text to --text."
            )
        document_frequencies = np.array([frequency_by_term[term] for term in terms])
        return cls(
            request.text_column, tuple(terms), 1 + np.log((1 + counts.sampled_row_count) / (1 + document_frequencies))
        )

    def encode(self, rows: Rows) -> Rows:
        counts: Any = rows.points
        term_indices = self._token_index.find_indices(counts.column_indices)
        known_counts = dataclasses.replace(
            counts, column_indices=term_indices.astype(np.int32), column_count=len(self.terms)
        ).filter_values(term_indices >= 0)
        features = known_counts.replace_values(
            (1 + np.log(known_counts.values, dtype=np.float64)) * self.idf[known_counts.column_indices]
        )
        return rows.replace_points(features.sort_column_indices())

    def encode_centers(self, centers: np.ndarray) -> np.ndarray:
        return centers

    def get_feature_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return self.terms

    def get_center_column_names(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        return self.terms

    def get_top_terms(self, centers: CsrMatrix) -> list[list[str]]:
        """Return the terms with the largest weights in each center."""
        center_rows = (centers[i : i + 1] for i in range(len(centers)))
        return [
            [self.terms[j] for j in center.column_indices[np.argsort(-center.values, kind="stable")[:TOP_TERM_COUNT]]]
            for center in center_rows
        ]

    def describe_centers(self, centers: Any) -> dict[str, Any]:
        return {"top_terms": self.get_top_terms(centers)}

    def to_json_fields(self) -> dict[str, Any]:
        return {"text": {"column": self.column, "terms": self.terms, "idf": self.idf}}

    @classmethod
    def from_json_fields(cls, fields: ModelFields, columns: tuple[str, ...]) -> TfIdfEncoder | None:
        if "text" not in fields:
            return None
        text_fields = fields.get_object("text")
        terms = text_fields.get_strings("terms")
        if ((idf := text_fields.get_numbers("idf", len(terms), exclusive_min=0)) > MAX_IDF).any():
            raise ValueError(f"`idf` has a value above {MAX_IDF}: {idf.max()} at index {idf.argmax()}")
        return cls(text_fields.get_string("column"), terms, idf)

    @functools.cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self.terms)
