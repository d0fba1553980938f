"""Stage 1: turn a file, a folder or a Python object into tables of records."""
