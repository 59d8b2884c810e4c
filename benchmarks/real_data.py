"""Real-world benchmark inputs: image patches, and dictionary text and its embeddings."""

import gzip
import json
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import PEER_PYTHON

PHOTO_NAMES = (
    "astronaut.png",
    "coffee.png",
    "chelsea.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "ihc.png",
    "retina.jpg",
)


def create_photo_patch_generator(stride: int) -> Callable[..., Iterable[np.ndarray]]:
    """Return a generator of pixels (d = 3) or square patches of scikit-image's photos, `stride` pixels apart."""

    def generate_chunks(row_count: int, d: int) -> Iterable[np.ndarray]:
        from PIL import Image
        from skimage.data import data_dir

        patch_size = round((d / 3) ** 0.5)
        for name in PHOTO_NAMES:
            image = np.asarray(Image.open(Path(data_dir, name)).convert("RGB"), "f4")
            windows = np.lib.stride_tricks.sliding_window_view(image, (patch_size, patch_size), axis=(0, 1))
            patches = windows[::stride, ::stride].reshape(-1, d)[:row_count]
            row_count -= len(patches)
            yield patches

    return generate_chunks


def read_wordnet() -> Iterator[tuple[str, str]]:
    """Yield the lexicographer file and the text of each WordNet definition. WordNet is by Princeton University."""
    for part_of_speech in "noun", "verb", "adj", "adv":
        for line in Path(f"/usr/share/wordnet/data.{part_of_speech}").read_text().splitlines():
            if not line.startswith(" "):
                yield f"file {line.split()[1]}", line.partition("| ")[2].partition('; "')[0].strip()


def generate_sentence_embeddings(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield all-MiniLM-L6-v2 embeddings of random WordNet definitions. The model comes from Hugging Face."""
    texts = [text for _, text in read_wordnet()]
    sample = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))[:row_count]]
    command = [PEER_PYTHON, Path(__file__).with_name("peers") / "embed_texts.py"]
    output = subprocess.run(command, input=json.dumps(sample).encode(), stdout=subprocess.PIPE, check=True).stdout
    yield np.frombuffer(output, np.float32).reshape(row_count, d)


def generate_passage_vectors(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield vectors of passages of the GNU Collaborative International Dictionary of English (Debian's dict-gcide)."""
    text = gzip.decompress(Path("/usr/share/dictd/gcide.dict.dz").read_bytes())
    entries = (re.sub(rb"\[.*?\]|\\.*?\\|[^A-Za-z]+", b" ", entry) for entry in text.split(b"\n\n"))  # no markup
    command = [PEER_PYTHON, Path(__file__).with_name("peers") / "embed_passages.py", str(row_count), str(d)]
    output = subprocess.run(command, input=b"\n".join(entries), stdout=subprocess.PIPE, check=True).stdout
    yield np.frombuffer(output, np.float32).reshape(row_count, d)


def generate_fashion_patches(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield nine square patches per image of Zalando's Fashion-MNIST (Debian's dataset-fashion-mnist)."""
    path, patch_size = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz"), round(d**0.5)
    images = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28)
    windows = np.lib.stride_tricks.sliding_window_view(images, (patch_size, patch_size), axis=(1, 2))
    stride = (28 - patch_size) // 2
    yield windows[:, ::stride, ::stride].reshape(-1, d)[:row_count].astype(np.float32)
