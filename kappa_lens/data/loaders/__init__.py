"""Any file or data set to `Question`s. load.py is the way in."""
