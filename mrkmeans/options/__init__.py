"""Option declarations, shared by the command line, the estimator and the jobs.

May import: errors.
"""
