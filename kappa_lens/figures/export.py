"""Save figures as files, and give a page what it needs to draw them."""

import json
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from kappa_lens.figures.paper import FOR_PAPER
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.errors import KappaLensError


def save(figure: go.Figure, path: str | Path) -> None:
    """Write a figure as PNG, SVG, PDF or self-contained HTML, by the path's suffix.

    Images need the `images` extra and Chrome or Chromium. They are 900 pixels wide unless the
    figure's layout has a width, and PNGs are drawn at twice that, or after `for_paper` at 384 dpi.
    """
    path = Path(path)
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "pdf", "html"):
        raise KappaLensError(f"Cannot save {path.name!r}: end it in .png, .svg, .pdf or .html.")
    content = figure.to_html().encode() if kind == "html" else _image(figure, kind)
    write_file(path, content)


def figure_data(figure: go.Figure) -> dict[str, Any]:
    """Return a figure in the plain types that plotly.js reads."""
    return json.loads(figure.to_json())


def drawing_script() -> str:
    """Return the source of plotly.js, for a page that works offline."""
    return get_plotlyjs()


def _image(figure: go.Figure, kind: str) -> bytes:
    try:
        import kaleido
        from kaleido.errors import BrowserFailedError, ChromeNotFoundError
    except ImportError:
        raise KappaLensError(
            "Saving an image needs kaleido: pip install 'kaleido>=1', or the images extra."
        ) from None
    scale = 1
    if kind == "png":
        scale = 4 if figure.layout.meta == FOR_PAPER else 2
    options: Any = {
        "format": kind,
        "scale": scale,
        "width": figure.layout.width or 900,
        "height": figure.layout.height or 500,
    }
    try:
        # plotly's own write_image fetches MathJax from the web, which no figure here uses.
        return kaleido.calc_fig_sync(figure_data(figure), opts=options, kopts={"mathjax": False})
    except (BrowserFailedError, ChromeNotFoundError) as error:
        raise KappaLensError(
            "Saving an image needs a working Chrome or Chromium: install one, or run "
            "plotly_get_chrome. Saving as .html needs neither."
        ) from error
