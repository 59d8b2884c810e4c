"""Fast, exact array operations: distances, nearest centers, sums, block sizes and thread pools.

Throughout, n is the number of points, d the number of columns and k the number of centers.

May import: no other project module except `record`.
"""
