"""The input of the jobs: packing rows into blocks, packed tables, and row coverage checks.

May import: checkpoints, runners, jobs, formats, storage and core.
"""
