"""The notebooks and the documentation's Python, run as written but at a reduced size."""

import re
from functools import partial
from pathlib import Path

import nbformat
import plotly.graph_objects as go
import pytest
import tiny
import torch
from nbclient import NotebookClient

import kappa_lens as kl
from kappa_lens.data import general

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning"),
]
ROOT = Path(__file__).parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REDUCE = """
import functools, kappa_lens
kappa_lens.load_questions = functools.partial(kappa_lens.load_questions, limit=12)
kappa_lens.run_study = functools.partial(kappa_lens.run_study, alphas=[1, 3], betas=[0])
kappa_lens.generate = functools.partial(kappa_lens.generate, max_new_tokens=4)
"""
TINY = "kappa_lens.load_model = lambda name, load=kappa_lens.load_model: load({!r})"


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def shown(monkeypatch, tmp_path):
    """Reduces the sizes, and gathers the figures that an example shows."""
    figures = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(go.Figure, "show", lambda figure: figures.append(figure))
    monkeypatch.setattr(kl, "load_questions", partial(kl.load_questions, limit=12))
    monkeypatch.setattr(kl, "run_study", partial(kl.run_study, alphas=[1, 3], betas=[0]))
    return figures


@pytest.fixture(scope="module")
def small_model():
    return kl.load_model(SMALL_MODEL, device="cpu")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs_and_draws(path, tmp_path):
    notebook, first_cell = nbformat.read(path, as_version=4), REDUCE
    first_cell += TINY.format(str(tiny.save(tmp_path / "tiny", num_hidden_layers=20)))
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first_cell))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)


def test_the_stored_notebooks_are_small_and_static():
    paths = list(ROOT.glob("notebooks/*.ipynb"))
    assert sum(path.stat().st_size for path in paths) < 3e6
    for path in paths:
        cells = nbformat.read(path, as_version=4).cells
        kinds = {
            k for cell in cells for out in cell.get("outputs", []) for k in out.get("data", {})
        }
        assert {"image/png"} <= kinds <= {"image/png", "text/html", "text/plain"}


def test_five_lines_lead_from_a_model_to_a_corrected_reply(monkeypatch, capsys):
    five_lines = python_blocks("README.md")[0]
    assert len(five_lines.strip().replace("\n\n", "\n").splitlines()) <= 5
    quarter = kl.load_questions("general")[::4]  # which is enough, and spares some minutes
    monkeypatch.setattr(general, "general_questions", lambda: quarter)
    exec(five_lines, names := {})
    assert capsys.readouterr().out.strip().endswith("Answer: (B")
    exec(five_lines.splitlines()[-1].strip(), names)  # outside the `with`
    assert not capsys.readouterr().out.strip().endswith("Answer: (B")


@pytest.mark.exhaustive
def test_the_first_example_runs(shown):
    exec(python_blocks("docs/index.md")[0], {})
    assert len(shown[0].data[0].x) == 30


@pytest.mark.hooked_transformer
@pytest.mark.skipif(not tiny.HAS_HOOKED_TRANSFORMER, reason="needs TransformerLens 3")
def test_the_readme_plots_a_pretrained_hooked_transformer(shown):
    from transformer_lens import HookedTransformer
    from transformers import AutoModelForCausalLM

    model = HookedTransformer.from_pretrained("gpt2", device="cpu")
    exec(python_blocks("README.md")[1], names := {"kl": kl, "model": model})
    assert len(shown[0].data[0].x) == 12
    rows = names["activations"]
    assert rows.origin["centered_weights"]
    raw = AutoModelForCausalLM.from_pretrained("gpt2")(torch.tensor(rows.tokens[:1])).logits[0, -1]
    found, expected = rows.option_logits[0], raw[rows.option_ids[0]]
    torch.testing.assert_close(found.softmax(-1), expected.softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.hooked_transformer
def test_a_real_model_equals_plain_hugging_face(small_model):
    from transformers import AutoModelForCausalLM

    rows = kl.collect(small_model, kl.load_questions("demo", limit=4), progress=False)
    assert not rows.warnings
    assert rows.option_mass.min() > 0.9
    referee = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32").requires_grad_(
        False
    )
    for row, tokens in enumerate(rows.tokens):
        logits = referee(torch.tensor([tokens]), logits_to_keep=1).logits[
            0, -1, rows.option_ids[row]
        ]
        torch.testing.assert_close(rows.option_logits[row], logits, atol=1e-3, rtol=0)
