"""Run a model for kappa_lens. Other packages import from here, and from nowhere deeper."""

import lazy_loader

# __init__.pyi lists the exports. They load on first use, so that a wrong model name, say, is
# refused before seconds go on importing transformers.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
