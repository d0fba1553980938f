"""Questions, their splits, and the prompts that show them.

`loaders/` reads `Question`s from files, `splits.py` divides them, `prompts.py` words them, and
`prompter.py` turns them into one model's tokens.
"""
