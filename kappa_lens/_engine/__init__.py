"""All that runs a model. `Engine` is the way in, and hooks.py attaches edits for users."""
