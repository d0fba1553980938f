"""Tensors in, tensors out: no model and no files."""
