"""Packed tables: a persistent format that every later release must read. docs/outputs.md specifies it.

May import: wire, results, readers, schema, storage and core.
"""
