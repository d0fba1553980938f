"""The manual's Python runs as written, on a tiny model, and all that it names exists."""

import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import tiny
import torch

import kappa_lens as kl

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = {p: p.read_text(encoding="utf-8") for p in (*ROOT.glob("*.md"), *DOCS.glob("*.md"))}
GIVEN = """
from typing import Any
import torch
import kappa_lens as kl
model: Any
questions: kl.QuestionSet
study: kl.Study
tokens: torch.Tensor
"""


def examples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_examples_pass_a_users_type_checker(tmp_path):
    for page in PAGES:
        (tmp_path / f"{page.stem}_page.py").write_text(GIVEN + "\n".join(examples(page)), "utf-8")
    # Libraries other than PyTorch have no say in our signatures, and take minutes to check.
    skipped = "transformers.*,transformer_lens.*,datasets.*,pandas.*"
    settings = (
        f"[mypy]\nignore_missing_imports = True\ncheck_untyped_defs = True\nmypy_path = {ROOT}\n"
    )
    (tmp_path / "mypy.ini").write_text(f"{settings}[mypy-{skipped}]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--follow-imports", "silent", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.parametrize(
    "page", ["python", "explorer", "portable", "hooks", "causes", "experiments", "extensions"]
)
def test_the_pages_examples_run(page, model, study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = examples(DOCS / f"{page}.md")
    assert blocks
    names = {"kl": kl, "model": model, "questions": tiny.questions(16), "study": study}
    names["tokens"] = torch.tensor(study.activations.tokens[:1])
    for block in blocks:
        exec(block, names)


def test_the_names_that_pages_and_messages_use_are_exported():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("kappa_lens/**/*.py")]
    names = set(re.findall(r"\bkl\.(\w+(?:\.\w+)*)", "\n".join([*PAGES.values(), *sources])))
    assert len(names) > 20
    for name in names:
        attrgetter(name)(kl)


def test_the_flags_that_pages_use_exist():
    surface = (ROOT / "tests/compatibility/surface.txt").read_text(encoding="utf-8")
    scripts = "--help --only --train-tenths --layers --orders --width --no-tests"
    tools = "--no-deps --resolution --multi_gpu --num_processes --exhaustive"
    known = set(re.findall(r"--[a-z][\w-]*", f"{surface} {scripts} {tools}"))
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", "\n".join(PAGES.values()))) <= known


def test_links_and_paths_outside_the_manual_lead_somewhere():
    text = PAGES[ROOT / "README.md"] + PAGES[ROOT / "CONTRIBUTING.md"]
    links = re.findall(r"\]\((?!https:)([^)#]+)", text)
    paths = re.findall(r"`((?:tests|docs|_\w+|figures)/[\w/.]*)`", text)
    assert len(links) > 10 < len(paths)
    assert [
        p
        for p in links + paths
        if not (ROOT / p).exists() and not (ROOT / "kappa_lens" / p).exists()
    ] == []


def test_the_api_page_lists_every_export():
    assert set(kl.__all__) <= set(re.findall(r"`(\w+)[`(]", PAGES[DOCS / "api.md"]))


def test_the_citation_names_this_version():
    assert f"\nversion: {kl.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
