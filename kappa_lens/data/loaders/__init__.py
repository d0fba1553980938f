"""Read any file or data set into `Question`s.

`load.py` is the way in, and `pipeline.py` runs the stages:

1. `sources/` turns a file, a folder or a Python object into `Table`s.
2. `columns/` finds each table's `Layout`: which column plays which role.
3. `rows/` turns each row into a question, or into the reason why it is none.

All three use `text/`, which recognises column names, option labels and kinds of cells.
"""
