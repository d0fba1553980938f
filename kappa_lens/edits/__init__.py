"""Edits to a model: the paper's KAPPA, the portable one, their rivals, and the hooks for all."""
