"""Data formats: input tables, result files, and the records that the driver and the tasks exchange.

May import: storage and core.
"""
