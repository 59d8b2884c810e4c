"""The rules that split and merge clusters to find k, and the tree that records them. The entry point is rule.py.

Terms used in this package:

- A *subcluster* is a small subset of the sample, with one center.
- A *candidate* is a set of centers obtained by merging subclusters: one possible k.
- A *Voronoi cell* is a center with the sampled rows nearest to it.
- A *dip* is a minimum in the density of rows between two centers. Its *score* is its depth in standard errors.
- An *outlier* is a sampled row that is far from all others.
- `mean_distance` is a cluster's mean distance from row to center, and `nearest_center_distance` the distance to the
  nearest other center. Output files call them `inner` and `ext`.

May import: seeding, iteration, data and kernels.
"""
