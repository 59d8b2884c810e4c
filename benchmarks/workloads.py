"""Benchmark input definitions. Each input file is generated under out/data on first use."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benchmarks.real_data import (
    create_photo_patch_generator,
    generate_fashion_patches,
    generate_passage_vectors,
    generate_sentence_embeddings,
)
from data.generate import generate_blobs, write_table

DATA_DIRECTORY = Path("out/data")


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    row_count: int
    d: int
    k: int
    format: str
    generate_chunks: Callable[[int, int], Iterable[np.ndarray]]  # called with row_count and d

    @property
    def title(self) -> str:
        return f"{self.row_count:,} × {self.d}, {self.name}, k={self.k}, {self.format}"

    @property
    def path(self) -> Path:
        path = DATA_DIRECTORY / f"{self.name.replace(' ', '-')}-{self.row_count}x{self.d}.{self.format}"
        if not path.exists():
            DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(f"partial-{path.name}")
            write_table(temporary_path, self.generate_chunks(self.row_count, self.d), self.row_count)
            temporary_path.rename(path)
        return path


def create_blob_generator(
    blob_count: int, center_bound: float, seed: int, dtype: type = np.float64
) -> Callable[..., Iterable[np.ndarray]]:
    return lambda row_count, d: (
        chunk.astype(dtype) for chunk in generate_blobs(row_count, d, blob_count, center_bound, seed)
    )


def create_sample_image_generator(index: int) -> Callable[..., Iterable[np.ndarray]]:
    """Return a generator of square patches (pixels, at d = 3) of scikit-learn's sample image `index`."""

    def generate_chunks(row_count: int, d: int) -> Iterable[np.ndarray]:
        from sklearn.datasets import load_sample_images

        patch_size = round((d / 3) ** 0.5)
        image = load_sample_images().images[index] / 255
        yield np.lib.stride_tricks.sliding_window_view(image, (patch_size, patch_size), axis=(0, 1)).reshape(-1, d)[
            :row_count
        ]

    return generate_chunks


def create_uniform_generator(seed: int) -> Callable[..., Iterable[np.ndarray]]:
    return lambda row_count, d: [np.random.default_rng(seed).random((row_count, d))]


def generate_sorted_uneven_blobs(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield blobs with unequal row counts and variances, sorted by blob."""
    rng = np.random.default_rng(22)
    for blob_row_count in rng.multinomial(row_count, rng.dirichlet(np.full(60, 0.7))):
        yield rng.uniform(-12, 12, d) + rng.uniform(0.5, 2) * rng.standard_normal((blob_row_count, d))


def generate_duplicates(row_count: int, d: int) -> Iterable[np.ndarray]:
    """Yield copies of 5,000 distinct rows of small integers, with skewed frequencies."""
    rng = np.random.default_rng(23)
    distinct_rows = rng.poisson(rng.gamma(2, 3, (5000, 1)) * rng.random((5000, d))).astype(float)
    yield distinct_rows[(5000 * rng.random(row_count) ** 3).astype(int)]


def create_embedding_generator(
    topic_count: int, latent_dimension: int, seed: int
) -> Callable[..., Iterable[np.ndarray]]:
    """Return a generator of float32 unit vectors: overlapping topics in `latent_dimension` dimensions, plus noise."""

    def generate_chunks(row_count: int, d: int) -> Iterable[np.ndarray]:
        rng = np.random.default_rng(seed)
        mixing_matrix = rng.standard_normal((latent_dimension, d)) / np.arange(1, latent_dimension + 1)[:, None] ** 0.5
        for latent_points in generate_blobs(row_count, latent_dimension, topic_count, 1.5, seed):
            chunk = latent_points @ mixing_matrix + rng.standard_normal((len(latent_points), d))
            yield (chunk / np.linalg.norm(chunk, axis=1, keepdims=True)).astype(np.float32)

    return generate_chunks


# The workloads on which constants may be tuned.
TUNING = (
    Workload("100 blobs", 1_000_000, 2, 100, "npy", create_blob_generator(100, 60, 0)),
    Workload("64 blobs", 1_000_000, 16, 64, "csv", create_blob_generator(64, 10, 0)),
    Workload("100 overlapping blobs", 1_000_000, 16, 64, "parquet", create_blob_generator(100, 2, 0)),
    Workload("photo patches", 270_000, 48, 64, "npy", create_sample_image_generator(0)),
    Workload("300 overlapping blobs", 200_000, 128, 128, "npy", create_blob_generator(300, 0.6, 0)),
    Workload("photo pixels", 273_280, 3, 128, "parquet", create_sample_image_generator(0)),
    Workload("no structure", 300_000, 8, 32, "npy", create_uniform_generator(1)),
    Workload("30 blobs", 2_500_000, 20, 30, "parquet", create_blob_generator(30, 7, 2, np.float32)),
    Workload("topics", 80_000, 512, 200, "npy", create_embedding_generator(300, 32, 3)),
    Workload("2000 blobs", 150_000, 24, 1500, "npy", create_blob_generator(2000, 3, 4, np.float32)),
    Workload("15 overlapping blobs", 12_000_000, 3, 12, "npy", create_blob_generator(15, 6, 5)),
)
# The workloads that the docs report. No constant is tuned on these.
HELD_OUT = (
    Workload("8 blobs", 1_000, 6, 8, "csv", create_blob_generator(8, 4, 11)),
    Workload("second photo pixels", 273_280, 3, 256, "csv", create_sample_image_generator(1)),
    Workload("second photo patches", 260_000, 75, 100, "parquet", create_sample_image_generator(1)),
    Workload("40 blobs", 3_000_000, 24, 40, "parquet", create_blob_generator(40, 6, 12, np.float32)),
    Workload("150 overlapping blobs", 700_000, 32, 100, "npy", create_blob_generator(150, 1.3, 13)),
    Workload("structureless", 400_000, 12, 50, "npy", create_uniform_generator(21)),
    Workload("sorted uneven blobs", 2_000_000, 10, 48, "parquet", generate_sorted_uneven_blobs),
    Workload("heavy duplicates", 2_000_000, 8, 64, "parquet", generate_duplicates),
    Workload("embeddings", 60_000, 768, 256, "npy", create_embedding_generator(500, 48, 24)),
    Workload("patches of seven photos", 70_000, 768, 1024, "npy", create_photo_patch_generator(6)),
    Workload("MiniLM on WordNet", 60_000, 384, 512, "npy", generate_sentence_embeddings),
    Workload("3000 blobs", 200_000, 16, 2048, "npy", create_blob_generator(3000, 4, 14, np.float32)),
    Workload("20 overlapping blobs", 20_000_000, 2, 16, "npy", create_blob_generator(20, 10, 15)),
)
# The workloads with thousands of clusters. Constants were tuned on the first, and not on the others.
TEXT_VECTORS = Workload("dictionary passages", 500_000, 384, 4096, "npy", generate_passage_vectors)
FASHION_PATCHES = Workload("Fashion-MNIST patches", 540_000, 400, 4096, "npy", generate_fashion_patches)
INDEX_VECTORS = Workload("dictionary passages", 2_000_000, 128, 65_536, "npy", generate_passage_vectors)
