"""k-means to the exact fixed point, as Hadoop Streaming jobs."""

import logging

from mrkmeans.errors import BusyError, JobError, UserError

# Lazy, because every task imports this package and importing scikit-learn takes a second.
lazy from mrkmeans.api import export_model, fit_model, predict_labels, update_model
lazy from mrkmeans.estimator import KMeans

__all__ = [
    "BusyError",
    "JobError",
    "KMeans",
    "UserError",
    "export_model",
    "fit_model",
    "predict_labels",
    "update_model",
]
__version__ = "0.3.0"

# Without a handler, Python would print warnings to standard error.
logging.getLogger(__name__).addHandler(logging.NullHandler())
