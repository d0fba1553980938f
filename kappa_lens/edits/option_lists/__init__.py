"""Find a question's options, and the place of its answer, in tokens that we did not write."""
