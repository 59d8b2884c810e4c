"""Drift detection: the statistics that labeling collects, the profile built from them, and the comparison of profiles.

May import: model, encoders, text, data, sparse, kernels.
"""
