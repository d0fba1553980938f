"""A study's results as a page, a terminal table and files."""
