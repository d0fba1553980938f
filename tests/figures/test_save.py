import struct
import sys
from xml.etree import ElementTree

import pytest
from figures import made_up
from report.browser import chromium

from kappa_lens import KappaLensError, figures

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def figure():
    return figures.accuracy(made_up.layers(4))


def saved(figure, path):
    chromium()
    figures.save(figure, path)
    return path.read_bytes()


def test_png_is_drawn_at_twice_the_size(figure, tmp_path):
    content = saved(figure, tmp_path / "new" / "figure.PNG")
    assert content.startswith(b"\x89PNG")
    assert struct.unpack(">II", content[16:24]) == (1800, 2 * figure.layout.height)


def test_svg_keeps_labels_as_text(tmp_path):
    label = "<b>costs $5 or $6</b> & %{x}"
    content = saved(figures.overlay({label: made_up.layers(4)}), tmp_path / "figure.svg")
    assert label in ElementTree.fromstring(content).itertext()


def test_pdf(figure, tmp_path):
    assert saved(figure, tmp_path / "figure.pdf").startswith(b"%PDF")


def test_without_kaleido_images_name_the_extra_and_html_still_works(figure, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(KappaLensError, match=r"kaleido>=1"):
        figures.save(figure, tmp_path / "figure.png")
    figures.save(figure, str(tmp_path / "figure.html"))
    (page,) = tmp_path.iterdir()
    assert b"Knowledge probe" in page.read_bytes()


def test_a_missing_browser_names_the_fix(figure, tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "no-browser"))
    with pytest.raises(KappaLensError, match="plotly_get_chrome"):
        figures.save(figure, tmp_path / "figure.png")


@pytest.mark.parametrize(
    ("name", "message"), [("figure.docx", r"\.png, \.svg"), ("file/figure.html", "Cannot write")]
)
def test_bad_paths_are_refused(figure, tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(KappaLensError, match=message):
        figures.save(figure, tmp_path / name)
