"""Sparse points: `CsrMatrix` and its kernel overloads. Importing any submodule registers all of them.

May import: kernels.
"""

from mrkmeans.core.sparse import csr_matrix, distances  # noqa: F401
