"""Clusters with size limits.

Each cluster has a *price*, and a row belongs to the cluster with the least *cost*: squared distance + price. The prices
are the dual variables of the transportation problem. One is positive only if its cluster is at its maximum size, and
negative only at its minimum.

May import: iteration, data and kernels.
"""
