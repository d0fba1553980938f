"""Plumbing: errors, files, memory, devices, processes and the kinds of model."""
