"""The output files of a run: the model file, the labels and the small CSV tables.

May import: readers, schema, storage and core.
"""
