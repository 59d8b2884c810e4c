"""Generate docs/methods.png, which compares four clustering methods with default parameters on three data sets."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn import datasets

from mrkmeans import KMeans

ROW_COUNT = 1500


def generate_datasets() -> dict[str, tuple[np.ndarray, int]]:
    """Return each data set's points and cluster count, by name."""
    blobs = datasets.make_blobs(ROW_COUNT, centers=[[0, 0], [4, 0], [2, 3.5], [8, 4]], random_state=0)[0]
    moons = datasets.make_moons(ROW_COUNT, noise=0.06, random_state=0)[0]
    moons[:75] = np.random.default_rng(0).uniform([-1.5, -1], [2.5, 1.5], (75, 2))
    rings = datasets.make_circles(ROW_COUNT, noise=0.05, factor=0.45, random_state=0)[0]
    return {"round groups that touch": (blobs, 4), "bands in noise": (moons, 2), "rings": (rings, 2)}


def main() -> None:
    figure, axes_grid = plt.subplots(3, 4, figsize=(10, 6.6), layout="constrained")
    for panels, (name, (points, k)) in zip(axes_grid, generate_datasets().items()):
        configurations = {"-k N": {"n_clusters": k}, "-k auto": {"n_clusters": "auto"}}
        configurations |= {f"--method {method}": {"method": method} for method in ("mean-shift", "dbscan")}
        for panel, (flags, options) in zip(panels, configurations.items()):
            labels = KMeans(**options).fit_predict(points)
            panel.scatter(*points[labels >= 0].T, c=labels[labels >= 0] % 10, s=3, cmap="tab10", vmin=0, vmax=10)
            panel.scatter(*points[labels < 0].T, c="black", s=8, marker="x", linewidths=0.5)
            panel.set(xticks=[], yticks=[], title=flags if panels[0] is axes_grid[0, 0] else "")
        panels[0].set_ylabel(name)
    figure.savefig("docs/methods.png", dpi=80)


if __name__ == "__main__":
    main()
