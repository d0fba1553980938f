"""Compute on tensors and arrays, with no model and no files."""
