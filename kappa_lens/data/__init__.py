"""Questions, their splits, and the prompts that show them."""
