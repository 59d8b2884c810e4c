"""Run faiss's e-means. The variant is the number of epochs. The labels are those of its last epoch."""

import time

import faiss
import numpy as np
from faiss.contrib.e_means import NumpyEmeans
from harness import CORE_COUNT, parse_arguments, read_points, write_labels, write_result


def main() -> None:
    arguments = parse_arguments(__doc__, ("1", "3"))
    points, epoch_count = read_points(arguments.input, np.float32), int(arguments.variant)
    faiss.omp_set_num_threads(CORE_COUNT)

    start = time.perf_counter()
    centers, labels = NumpyEmeans(points.shape[1], arguments.k, epoch_count, seed=arguments.seed).train(points)
    fit_seconds = time.perf_counter() - start

    write_labels(arguments.output_directory, labels)
    write_result(arguments.output_directory, centers, fit_seconds, epoch_count)


if __name__ == "__main__":
    main()
