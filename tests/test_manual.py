"""The manual's Python runs as written, on a tiny model."""

import re
from pathlib import Path

import pytest
import tiny
import torch

import kappa_lens as kl

DOCS = Path(__file__).parent.parent / "docs"


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.parametrize(
    "page", ["python.md", "hooks.md", "baselines.md", "experiments.md", "extensions.md"]
)
def test_the_pages_examples_run(page, model, study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(
        r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    names = {"kl": kl, "model": model, "questions": tiny.questions(16), "study": study}
    names["tokens"] = torch.tensor(study.activations.tokens[:1])
    for block in blocks:
        exec(block, names)
