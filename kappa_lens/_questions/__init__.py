"""Questions, their splits, and their flaws."""
