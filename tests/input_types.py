"""Small text, mixed, geographic and sparse inputs, for the tests of every runner."""

import numpy as np

INPUT_TYPES = ("text", "mixed", "geo", "sparse")


def write_input(input_type, directory, n=300):
    """Write a file of `n` rows in three clusters. Return its path and the options to fit it with."""
    rng = np.random.default_rng(0)
    true_labels, path = rng.integers(3, size=n).tolist(), directory / f"{input_type}.csv"
    if input_type == "sparse":
        import scipy.sparse

        columns = np.array(true_labels)[:, None] * 20 + rng.integers(30, size=(n, 6))
        entries = rng.uniform(1, 2, 6 * n), (np.arange(n).repeat(6), 997 * columns.ravel())
        scipy.sparse.save_npz(path := directory / "sparse.npz", scipy.sparse.csr_array(entries, (n, 10**5)))
        return path, ["-k", 3]
    if input_type == "text":
        lines = [
            f"d{i}," + " ".join(f"wörd{20 * label + j}" for j in rng.integers(30, size=8))
            for i, label in enumerate(true_labels)
        ]
        lines[5] = "d5,"
        header, options = "name,body", ["--text", "body"]
    elif input_type == "mixed":
        lines = [
            f"{rng.lognormal(2 * label):.3f},{rng.normal(label):.3f},{'abcd'[label + rng.integers(2)]}"
            for label in true_labels
        ]
        header, options = "spent,score,plan", ["--categories", "plan", "--log", "spent", "--scale", "robust"]
    else:
        lines = [
            f"{rng.normal(9 * label):.3f},{rng.normal(355 + 5 * label, 3) % 360 - 180:.3f}" for label in true_labels
        ]
        header, options = "lat,lon", ["--metric", "geo"]
    path.write_text("\n".join([header, *lines, ""]), encoding="utf-8")
    return path, ["-k", 3, *options]
