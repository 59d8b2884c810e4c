"""Numerical algorithms on NumPy arrays, independent of file formats and mrjob.

May import: options and errors.
"""
