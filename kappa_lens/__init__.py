"""Measure and close the gap between what a language model knows and what it answers."""

import lazy_loader

__version__ = "1.2.0"

# __init__.pyi lists the exports. They load on first use, so that `--help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
