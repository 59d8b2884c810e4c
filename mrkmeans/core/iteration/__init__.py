"""In-memory Lloyd iterations, acceleration between rounds, and the outlier radius.

May import: data and kernels.
"""
