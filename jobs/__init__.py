"""The MRJob classes, one per file, and their base classes.

May import: formats, storage and core.
"""
