"""Stage 2: find which column of a table plays which role."""
