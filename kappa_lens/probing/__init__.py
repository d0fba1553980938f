"""Activations, the probes that are fitted on them, and the gap and geometry that those show."""
