"""Run the notebooks at full size, and store them with outputs that GitHub shows.

    python notebooks/run.py [NOTEBOOK ...]

Figures and the explorer become images; the explorer's is also the README's. Progress bars and
warnings are dropped. It needs the `dev` extra, and Chromium on PATH.
"""

import base64
import io
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
import plotly.graph_objects as go
from nbclient import NotebookClient
from PIL import Image
from playwright.sync_api import sync_playwright

import kappa_lens as kl

HERE = Path(__file__).parent
FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"
# The explorer's page, with its last state in place of a kernel.
RENDER = """async state => {
    const code = URL.createObjectURL(new Blob([state._esm], {type: "text/javascript"}));
    const model = {get: name => state[name], on() {}, send() {}};
    (await import(code)).default.render({model, el: document.body});
}"""


def figure_image(figure):
    with tempfile.TemporaryDirectory() as folder:
        kl.figures.save(figure, path := Path(folder, "figure.png"))
        return path.read_bytes()


def explorer_image(state):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 920, "height": 900}, device_scale_factor=1.5)
        page.add_style_tag(content=state["_css"])
        page.evaluate(RENDER, state)
        return page.locator(".kl-explorer").screenshot()


def in_few_colours(image):
    """A third of the size."""
    smaller, colours = io.BytesIO(), Image.open(io.BytesIO(image)).convert("RGB")
    colours.quantize(method=Image.Quantize.MAXCOVERAGE).save(smaller, "png", optimize=True)
    return smaller.getvalue()


def static(output, widgets):
    """The output as it is stored, or None."""
    data = output.get("data", {})
    if FIGURE in data:
        figure = go.Figure(data[FIGURE])
        image, width = figure_image(figure), figure.layout.width or 900
    elif WIDGET in data:
        if "_esm" not in (state := widgets[data[WIDGET]["model_id"]]["state"]):
            return None
        image, width = explorer_image(state), 900
        (HERE.parent / "assets/explorer.png").write_bytes(image)
    else:
        return None if output.get("name") == "stderr" else output
    shown = {"image/png": base64.b64encode(in_few_colours(image)).decode()}
    return nbformat.v4.new_output("display_data", shown, metadata={"image/png": {"width": width}})


def run(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        place = {"metadata": {"path": folder}}
        NotebookClient(notebook, record_timing=False, resources=place).execute()
    saved = notebook.metadata.pop("widgets", {})
    widgets = next(iter(saved.values()), {}).get("state", {})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(None, (static(output, widgets) for output in cell.outputs)))
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(HERE.glob("*.ipynb")):
        run(name)
