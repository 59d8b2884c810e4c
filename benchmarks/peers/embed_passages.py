"""Write ROW_COUNT unit vectors of DIMENSION columns to standard output as float32, for passages of standard input.

A vector is the mean of all-MiniLM-L6-v2's static token vectors, weighted by inverse token frequency. That takes seconds
for a corpus, whereas running the model would take an hour.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy import sparse
from tokenizers import Tokenizer

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
PASSAGE_TOKENS = 16
# The constant of smooth inverse frequency weighting (Arora, Liang and Ma, 2017).
FREQUENCY_SMOOTHING = 1e-3
PADDING_ID = 0


def embed_passages(lines: list[str], row_count: int, dimension: int) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json")).compile()
    token_vectors = load_file(hf_hub_download(MODEL_NAME, "model.safetensors"))["embeddings.word_embeddings.weight"]
    tokens = np.array([token for line in lines for token in tokenizer.encode(line).ids if token != PADDING_ID])
    weights = FREQUENCY_SMOOTHING / (FREQUENCY_SMOOTHING + np.bincount(tokens) / len(tokens))
    starts = np.linspace(0, len(tokens) - PASSAGE_TOKENS, row_count).astype(int)
    passages = tokens[starts[:, None] + np.arange(PASSAGE_TOKENS)].ravel()
    passage_weights = sparse.csr_array(
        (weights[passages].astype(np.float32), passages, PASSAGE_TOKENS * np.arange(row_count + 1)),
        (row_count, len(token_vectors)),
    )
    vectors = passage_weights @ (token_vectors - token_vectors.mean(axis=0))[:, :dimension]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    sys.stdout.buffer.write(embed_passages(sys.stdin.read().splitlines(), *map(int, sys.argv[1:])).data)
