"""Run faiss k-means with default parameters.

The variant `default` trains on at most 256 rows per cluster, and `all` trains on all rows.
"""

import time

import faiss
import numpy as np
from harness import CORE_COUNT, parse_arguments, read_points, write_labels, write_result


def main() -> None:
    arguments = parse_arguments(__doc__, ("default", "all"))
    points = read_points(arguments.input, np.float32)
    n, d = points.shape
    faiss.omp_set_num_threads(CORE_COUNT)
    options = {"max_points_per_centroid": -(-n // arguments.k)} if arguments.variant == "all" else {}
    model = faiss.Kmeans(d, arguments.k, seed=arguments.seed, **options)

    # `fit_seconds` includes label assignment, as scikit-learn's `fit` does.
    start = time.perf_counter()
    model.train(points)
    _, labels = model.assign(points)
    fit_seconds = time.perf_counter() - start

    training_row_count = min(n, arguments.k * model.cp.max_points_per_centroid)
    write_labels(arguments.output_directory, labels)
    write_result(arguments.output_directory, model.centroids, fit_seconds, len(model.obj) * training_row_count / n)


if __name__ == "__main__":
    main()
