"""The Executor interface (`base.py`), and its implementations for arrays and for mrjob's runners.

May import: warm_start, loop, tables, checkpoints, runners, jobs, formats, storage and core.
"""
