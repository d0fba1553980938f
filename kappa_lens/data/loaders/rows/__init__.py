"""Stage 3: turn each row into a question, or into the reason why it is none."""
