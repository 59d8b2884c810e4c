"""File access: the Storage interface and input discovery (base.py), and a module each for local disk, HDFS and S3.

staging.py uploads input files that tasks cannot access, and table_formats/ selects the live files of tables. A remote
storage is built from a runner's settings, so `Platform.get_storage` in drivers/runners selects one for a path.

May import: errors and record.
"""
