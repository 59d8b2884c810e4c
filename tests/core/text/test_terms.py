"""Tokenization, document frequencies, and clustering of documents by topic."""

import collections
import csv
import functools
import json
import re
import unicodedata

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import adjusted_rand_score

from mrkmeans.core.encoders.tf_idf import STOP_WORDS
from mrkmeans.core.text import terms, tokens
from mrkmeans.core.text.terms import count_terms
from mrkmeans.core.text.tokens import StringArray, TokenIndex


def count_document_terms(document):
    count_matrix, frequencies = count_terms([document])
    terms = list(frequencies.get_most_common(1000))
    return {
        terms[index]: int(count)
        for index, count in zip(TokenIndex(terms).find_indices(count_matrix.column_indices), count_matrix.values)
    }


def make_corpus(topic_count=4, document_count=400, seed=0, separator=" "):
    """Return documents and their topics. Each topic has 30 exclusive terms, and 50 more are common to all topics."""
    rng, labels = np.random.default_rng(seed), np.arange(document_count) % topic_count
    format_term = (
        (lambda term_id: f"w{term_id}x")
        if separator
        else (lambda term_id: chr(0x4E00 + 2 * term_id) + chr(0x4E01 + 2 * term_id))
    )
    term_ids = np.c_[
        50 + 30 * labels[:, None] + rng.integers(30, size=(document_count, 10)),
        rng.integers(50, size=(document_count, 4)),
    ]
    return [separator.join(map(format_term, row)) + ", and the rest." for row in term_ids], labels


@pytest.fixture
def write_documents(tmp_path):
    def write_documents(texts, name="documents.csv"):
        with open(tmp_path / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "body"), *enumerate(texts)])
        return tmp_path / name

    return write_documents


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("The cat's CAT, a cat_2!", {"the": 1, "cat": 3}),
        ("Straße STRASSE ｃａｆé cafe\u0301", {"strasse": 2, "café": 2}),
        ("机器学习，猫 GPU加速", {"机器": 1, "器学": 1, "学习": 1, "猫": 1, "gpu": 1, "加速": 1}),
        ("हिन्दी भाषा 😀\0\ud800 " + "x" * 41, {"हिन्दी": 1, "भाषा": 1}),
        ("", {}),
    ],
)
def test_counts_normalized_terms(document, expected):
    assert count_document_terms(document) == expected


def test_token_index_finds_only_indexed_tokens():
    strings = [f"{number:x}" for number in range(5000)]
    indices = TokenIndex(strings[::2]).find_indices(StringArray.from_strings(strings).compute_hashes())
    assert indices.tolist() == [-1 if number % 2 else number // 2 for number in range(5000)]


@pytest.mark.parametrize("max_entries", [10**6, 300])
@pytest.mark.parametrize("seed", range(3))
def test_frequencies_are_bounded_and_independent_of_splits(monkeypatch, max_entries, seed):
    monkeypatch.setattr(tokens, "MAX_TOKEN_COUNT_ENTRIES", max_entries)
    texts = [f"{text} id{number}" for number, text in enumerate(make_corpus(seed=seed)[0])]
    rng = np.random.default_rng(seed)
    expected = count_terms(texts)[1]
    partial_frequencies = [
        count_terms([texts[i] for i in indices])[1] for indices in np.array_split(rng.permutation(400), 7)
    ]
    merged_statistics = functools.reduce(tokens.TokenFrequencies.merge, partial_frequencies)
    assert len(merged_statistics.keys) <= max_entries
    assert (merged_statistics.get_most_common(10**6), merged_statistics.sampled_row_count) == (
        expected.get_most_common(10**6),
        expected.sampled_row_count,
    )
    assert expected.get_most_common(10)["rest"] == expected.sampled_row_count
    if max_entries > 300:
        assert expected.get_most_common(10**6) == collections.Counter(
            term for text in texts for term in set(re.findall(r"\w\w+", text))
        )


def test_distances_match_scikit_learn_tf_idf_cosine(run_cli, write_documents):
    texts = make_corpus()[0]
    result = run_cli("fit", write_documents(texts), "--text", "body", "-k", 4)
    vectorizer = TfidfVectorizer(stop_words=list(STOP_WORDS), min_df=2, sublinear_tf=True)
    features = vectorizer.fit_transform(texts).toarray()
    assert sorted(result.model["text"]["terms"]) == list(vectorizer.get_feature_names_out())
    sums = np.array([features[result.labels == cluster].sum(axis=0) for cluster in range(4)])
    cosine_distances = 1 - features @ (sums / np.linalg.norm(sums, axis=1, keepdims=True)).T
    np.testing.assert_array_equal(result.labels, cosine_distances.argmin(axis=1))
    np.testing.assert_allclose(
        np.array(result.read_column("distance"), float), cosine_distances.min(axis=1), atol=1e-12
    )


@pytest.mark.parametrize("separator", [" ", ""], ids=["spaced", "unspaced"])
@pytest.mark.parametrize(
    "extra_args", [["-k", 4], ["-k", "auto"], ["-k", 4, "--sample-rows", 150, "--splits", 3]], ids=str
)
def test_recovers_topics_and_reports_top_terms(run_cli, write_documents, separator, extra_args):
    texts, topics = make_corpus(separator=separator)
    result = run_cli("fit", path := write_documents([*texts, "", "the unheardof"]), "--text", "body", *extra_args)
    assert adjusted_rand_score(topics, result.labels[:-2]) == 1
    assert (result.labels[-2:].tolist(), result.model["skipped"], result.model["format"]) == ([-1, -1], 2, 2)
    report_html = result.files["report.html"].decode()
    nearest_document = texts[np.array(result.read_column("distance")[:-2], float).argmin()]
    assert all(terms[0] in result.stdout and terms[0] in report_html for terms in result.model["top_terms"])
    assert nearest_document not in report_html + result.stdout + json.dumps(result.model, ensure_ascii=False)
    assert run_cli("predict", result.directory, path).files["labels.csv"] == result.files["labels.csv"]


def test_sweep_chooses_topic_count(run_cli, write_documents):
    assert "k = 4" in run_cli("sweep", write_documents(make_corpus()[0]), "--text", "body", "-k", "2..6").stdout


def test_labels_are_independent_of_model_term_order(run_cli, write_documents):
    result = run_cli("fit", path := write_documents(make_corpus()[0]), "--text", "body", "-k", 4)
    model = result.model
    model["text"].update(terms=model["text"]["terms"][::-1], idf=model["text"]["idf"][::-1])
    for center in model["centers"]:
        center["columns"] = [model["width"] - 1 - column for column in center["columns"]]
    (edited_path := path.with_name("edited.json")).write_text(json.dumps(model))
    np.testing.assert_array_equal(run_cli("predict", edited_path, path).labels, result.labels)


def test_vocabulary_size_is_bounded(run_cli, write_documents, monkeypatch):
    monkeypatch.setattr("mrkmeans.core.encoders.tf_idf.MAX_VOCABULARY_SIZE", 20)
    assert (
        len(run_cli("fit", write_documents(make_corpus()[0]), "--text", "body", "-k", 2).model["text"]["terms"]) == 20
    )


@pytest.mark.parametrize("option", ["--method fuzzy", "--scale standard", "--outliers auto", "--metric euclidean"])
def test_rejects_option_unsupported_with_text(run_cli, write_documents, option):
    result = run_cli("fit", write_documents(make_corpus()[0]), "--text", "body", "-k", 2, *option.split(), status=2)
    assert option.split()[0] in result.stderr


def test_rejects_documents_without_common_term(run_cli, write_documents):
    result = run_cli("fit", write_documents(["one", "two"]), "--text", "body", "-k", 1, status=2)
    assert re.search(r"\bterms?\b", result.stderr)


def test_normalization_matches_regular_expression_on_every_document():
    rng = np.random.default_rng(0)
    alphabet = [*"0123456789" * 8, *"  --aA\u00ad\u2060\u0301\ufb01\uff11"]
    documents = ["".join(rng.choice(alphabet, length)) for length in rng.integers(14, size=3000)]
    expected = "".join(
        unicodedata.normalize("NFKC", re.sub(r"[\u00ad\u2060]|[0-9](?:[ -]?[0-9]){8,}", "", document)).casefold() + " "
        for document in documents
    )
    assert "".join(map(chr, terms._normalize_documents(documents).code_points)) == expected
