"""The controls: what else could explain a probe's or an edit's gain."""
