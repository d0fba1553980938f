"""Explore a study's questions and edits live, in a notebook."""
