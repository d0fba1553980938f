"""Plots by layer: of one study, of several together, and of their differences."""
