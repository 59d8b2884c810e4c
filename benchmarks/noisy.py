"""Generate docs/noisy.png, which compares k-means, k-medoids and outlier removal on blobs with uniform noise."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.paper import generate_blob_grid
from benchmarks.quality import add_uniform_noise, matches_all_centers
from mrkmeans import KMeans

K = 8
CONFIGURATIONS = {"means": {}, "--method medoids": {"method": "medoids"}, "--outliers auto": {"outliers": "auto"}}


def main() -> None:
    blobs = generate_blob_grid(K, 400)
    points, true_centers = add_uniform_noise(blobs, 0), KMeans(K).fit(blobs).cluster_centers_
    low, high = blobs.min() - 12, blobs.max() + 12
    figure, panels = plt.subplots(1, 3, figsize=(10, 3.7), layout="constrained")
    for panel, (name, options) in zip(panels, CONFIGURATIONS.items()):
        model = KMeans(K, **options).fit(points)
        centers, is_inlier = model.cluster_centers_, model.labels_ >= 0
        panel.scatter(*points[is_inlier].T, c=model.labels_[is_inlier], s=4, cmap="tab10", vmin=0, vmax=10)
        panel.scatter(*points[~is_inlier].T, c="grey", s=14, marker="x")
        panel.scatter(*centers.T, c="black", s=70, marker="+")
        noise_center_count = np.count_nonzero(((centers < blobs.min()) | (centers > blobs.max())).any(axis=1))
        summary = (
            "every blob found"
            if matches_all_centers(centers, true_centers)
            else f"{noise_center_count} of {K} centers lost to noise"
        )
        panel.set(
            title=f"{name}\n{summary}, {np.count_nonzero(~is_inlier)} flagged", xlim=(low, high), ylim=(low, high)
        )
    figure.savefig("docs/noisy.png", dpi=90)


if __name__ == "__main__":
    main()
