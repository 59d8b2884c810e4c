"""Rows, and the statistics and samples that a pass computes from them.

May import: kernels.
"""
