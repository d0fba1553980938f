"""Plumbing: errors, memory, devices, processes, the kinds of model, and in disk/ the files."""
