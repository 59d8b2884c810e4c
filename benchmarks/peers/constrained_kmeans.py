"""Run k-means-constrained with one start, and sizes within 5% of the mean."""

import math
import time

import numpy as np
from harness import parse_arguments, read_points, write_labels, write_result
from k_means_constrained import KMeansConstrained


def main() -> None:
    arguments = parse_arguments(__doc__)
    points = read_points(arguments.input)
    mean_size = len(points) / arguments.k
    limits = math.ceil(0.95 * mean_size), math.floor(1.05 * mean_size)

    start = time.perf_counter()
    model = KMeansConstrained(arguments.k, *limits, n_init=1, random_state=arguments.seed).fit(points)
    fit_seconds = time.perf_counter() - start

    write_labels(arguments.output_directory, model.labels_)
    sse = float(np.square(points - model.cluster_centers_[model.labels_]).sum())
    write_result(arguments.output_directory, model.cluster_centers_, fit_seconds, int(model.n_iter_), sse=sse)


if __name__ == "__main__":
    main()
