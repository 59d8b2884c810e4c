"""Data that is sent between the driver and the tasks: records, blocks of rows, and the code archive.

May import: readers, schema, storage and core.
"""
