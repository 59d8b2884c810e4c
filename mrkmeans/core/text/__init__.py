"""Hashing and counting of strings: the terms of documents and the values of categorical columns.

A *token* is a term or a category. Rows store token hashes, since no task knows the vocabulary while it packs them.

May import: data, sparse and kernels.
"""
