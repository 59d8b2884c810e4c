"""Run scikit-learn's k-means with default parameters.

The variants are `default` (KMeans), `minibatch` (MiniBatchKMeans) and `intelex` (Intel's KMeans).
"""

import time

from harness import CORE_COUNT, parse_arguments, read_points, write_labels, write_result
from sklearn.cluster import KMeans, MiniBatchKMeans
from threadpoolctl import threadpool_limits


def main() -> None:
    arguments = parse_arguments(__doc__, ("default", "minibatch", "intelex"))
    points = read_points(arguments.input)
    is_minibatch = arguments.variant == "minibatch"
    estimator_class = MiniBatchKMeans if is_minibatch else KMeans
    if arguments.variant == "intelex":
        from sklearnex.cluster import KMeans as estimator_class
    model = estimator_class(n_clusters=arguments.k, random_state=arguments.seed)

    with threadpool_limits(CORE_COUNT):
        start = time.perf_counter()
        model.fit(points)
        fit_seconds = time.perf_counter() - start

    n = len(points)
    pass_count = model.n_steps_ * min(model.batch_size, n) / n if is_minibatch else model.n_iter_
    write_labels(arguments.output_directory, model.labels_)
    write_result(arguments.output_directory, model.cluster_centers_, fit_seconds, pass_count)


if __name__ == "__main__":
    main()
