"""Schema inference: the columns of a table, and which of them are clustered or passed through to the output.

May import: storage and core.
"""
