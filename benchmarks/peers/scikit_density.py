"""Run scikit-learn's DBSCAN or MeanShift on CORE_COUNT cores.

Usage: scikit_density.py INPUT OUTPUT_DIRECTORY CLASS_NAME PARAMETERS_JSON
"""

import json
import sys
from pathlib import Path

import numpy as np
from harness import CORE_COUNT, read_points, write_labels
from sklearn import cluster


def main() -> None:
    path, output_directory, class_name, parameters = sys.argv[1:]
    model = getattr(cluster, class_name)(n_jobs=CORE_COUNT, **json.loads(parameters)).fit(read_points(Path(path)))
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    write_labels(Path(output_directory), model.labels_)
    cores_or_modes = model.core_sample_indices_ if class_name == "DBSCAN" else model.cluster_centers_
    np.savez(Path(output_directory, "result.npz"), cores_or_modes=cores_or_modes, labels=model.labels_)


if __name__ == "__main__":
    main()
