"""The controls: what else could explain a gain, and what an edit harms."""
