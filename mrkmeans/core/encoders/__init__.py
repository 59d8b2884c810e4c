"""Encoders: the stored transforms from input columns to the features that are clustered, one per module.

May import: text, data, sparse and kernels.
"""
