"""The drivers that turn a table into a result, with their checkpoints and output directory.

May import: jobs, formats, storage and core.
"""
