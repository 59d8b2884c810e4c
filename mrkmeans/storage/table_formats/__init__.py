"""Tables stored as directories of files: partition keys, and the formats whose files may include obsolete rows.

May import: errors, and `files` and `uris` from the parent package.
"""
