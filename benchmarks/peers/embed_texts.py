"""Read a JSON list of texts from standard input, and write their all-MiniLM-L6-v2 unit vectors as float32."""

import json
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
DIMENSION = 384
BATCH_SIZE = 128
PADDING_ID = 0


def embed_texts(texts: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json")).compile()
    model = InferenceSession(hf_hub_download(MODEL_NAME, "onnx/model.onnx"))
    tokens = [[token for token in tokenizer.encode(text).ids if token != PADDING_ID] for text in texts]
    vectors = np.empty((len(texts), DIMENSION), np.float32)
    # Batches are sorted by length, which minimizes padding.
    for indices in np.array_split(np.argsort(list(map(len, tokens))), len(texts) // BATCH_SIZE + 1):
        max_length = len(tokens[indices[-1]])
        ids = np.array([np.pad(tokens[index], (0, max_length - len(tokens[index]))) for index in indices])
        mask = np.sign(ids)
        (hidden_states,) = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        vectors[indices] = (hidden_states * mask[:, :, None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


if __name__ == "__main__":
    sys.stdout.buffer.write(embed_texts(json.load(sys.stdin)).tobytes())
