"""Save a whole study in one file, and open it again."""
