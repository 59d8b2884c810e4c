"""Shared code for text formats: splitting into lines, parsing numbers, and detecting the dialect and the header.

May import: the Reader interface and batch.py, schema and storage. It imports no format.
"""
