"""Apply an edit in a user's own calls, by following the tokens from pass to pass."""
