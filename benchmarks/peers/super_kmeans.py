"""Run SuperKMeans with default parameters.

The variant `default` labels the rows exactly, and `training` uses the approximate `assign_training_points`.
"""

import time

import numpy as np
from harness import CORE_COUNT, parse_arguments, read_points, write_labels, write_result
from superkmeans import SuperKMeans


def main() -> None:
    arguments = parse_arguments(__doc__, ("default", "training"))
    points = read_points(arguments.input, np.float32)
    model = SuperKMeans(arguments.k, points.shape[1], n_threads=CORE_COUNT, seed=arguments.seed)

    start = time.perf_counter()
    centers = model.train(points)
    assign_points = model.assign_training_points if arguments.variant == "training" else model.assign
    labels = assign_points(points, centers)
    fit_seconds = time.perf_counter() - start

    write_labels(arguments.output_directory, labels)
    write_result(arguments.output_directory, centers, fit_seconds, float("nan"))


if __name__ == "__main__":
    main()
