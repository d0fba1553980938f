"""Keep what the model has computed on disk."""
