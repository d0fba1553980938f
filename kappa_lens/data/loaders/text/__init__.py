"""Recognise what a piece of text is: a column's name, a label, a list or a kind of cell."""
