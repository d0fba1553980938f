"""Questions to ask of fitted probes and edits. Each returns a DataFrame."""
