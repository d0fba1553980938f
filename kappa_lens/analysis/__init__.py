"""Analyse fitted probes and edits. Each analysis returns a DataFrame."""
