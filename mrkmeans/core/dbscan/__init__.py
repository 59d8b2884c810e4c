"""DBSCAN: partitioning the space, clustering one partition, merging the local clusters, and choosing eps.

May import: iteration, data, kernels, options and errors. Only functions that tasks call import SciPy.
"""
