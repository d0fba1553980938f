"""Lay prompts out in batches, and run those."""
