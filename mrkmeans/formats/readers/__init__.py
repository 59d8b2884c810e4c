"""Input readers: the Reader interface (reader.py), one module per format, and the format registry (registry.py).

May import: schema, storage and core.
"""
