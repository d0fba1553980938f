"""Fit portable KAPPA."""
