"""The computation of a round: the `Method` interface, and one module per clustering method.

May import: the rest of core.
"""
