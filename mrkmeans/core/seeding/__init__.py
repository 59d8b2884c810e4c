"""Initial centers from the sample: one module for each seeding or local search algorithm.

May import: iteration, data, kernels, options and errors.
"""
