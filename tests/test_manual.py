"""What is public is what the manual shows: its Python runs, and all that it names exists."""

import ast
import inspect
import re
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from importlib import metadata, resources
from operator import attrgetter
from pathlib import Path

import plotly.graph_objects as go
import pytest
import tiny
import torch
from cyclopts import CycloptsError
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import kappa_lens as kl
from kappa_lens.cli import app

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = {p: p.read_text(encoding="utf-8") for p in (*ROOT.glob("*.md"), *DOCS.glob("*.md"))}
# The changelog also names what is gone, and the contributors' guide what is private.
MANUAL = [page for page in sorted(PAGES) if page.stem not in ("CHANGELOG", "CONTRIBUTING")]
COMMANDS = [name for name in app if not name.startswith("-")]
# What the manual's variables may hold.
VARIABLES = {
    "activations": ["Activations"],
    "edit": ["Kappa", "PortableKappa"],
    "explorer": ["Explorer"],
    "kappa": ["Kappa"],
    "probes": ["Probes"],
    "questions": ["QuestionSet"],
    "study": ["Study"],
}
# TransformerLens's own, and a role that `--column` takes.
OTHER_KEYWORDS = {"attention_mask", "prepend_bos", "context"}
OTHER_TOOLS_FLAGS = {
    "--exhaustive",
    "--help",
    "--multi_gpu",
    "--no-deps",
    "--no-tests",
    "--num_processes",
    "--resolution",
}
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


def code_spans(text):
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return re.findall(r"`([^`\n]+)`", prose)


def members(kind):
    """Return the names of a class's attributes, with the fields that have no default."""
    fields = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return {*dir(kind), *fields}


def public_methods(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kappa_lens")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    values = [getattr(kind, name) for name in names]
    return [value for value in values if inspect.isfunction(value) or inspect.ismethod(value)]


def public_callables():
    """Map each name to the exported functions, classes and methods that bear it."""
    found = {}
    for module in (kl, kl.figures, kl.experiments):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                found.setdefault(name, []).append(value)
            elif inspect.isclass(value) and not issubclass(value, Exception):
                found.setdefault(name, []).append(value)
                for method in public_methods(value):
                    found.setdefault(method.__name__, []).append(method)
    return found


def accepts(function, call):
    """Say whether a function takes the arguments of a call, which may leave some out."""
    keywords = {keyword.arg: None for keyword in call.keywords}
    try:
        inspect.signature(function).bind_partial(*call.args, **keywords)
    except TypeError:
        return False
    return True


def wrong_python(text):
    """Return the calls, keywords and attributes in a page's prose that the package lacks."""
    callables = public_callables()
    keywords = set(OTHER_KEYWORDS)
    for functions in callables.values():
        for function in functions:
            keywords.update(inspect.signature(function).parameters)

    wrong = []
    for span in code_spans(text):
        keyword = re.match(r"([a-z_]+)=(?!\w+,)", span)
        if keyword and keyword[1] not in keywords:
            wrong.append(span)

        attribute = re.match(r"(\w+)\.(?!safetensors|csv|jsonl?\b)(\w+)", span)
        if attribute and attribute[1] in VARIABLES:
            kinds = [getattr(kl, name) for name in VARIABLES[attribute[1]]]
            if not any(attribute[2] in members(kind) for kind in kinds):
                wrong.append(span)

        called = re.fullmatch(r"(?:\w+\.)*(\w+)\(.*\)", span)
        if called and called[1] in callables:
            source = span.replace("…", "").replace("=)", "=...)")
            call = ast.parse(source, mode="eval").body
            if not any(accepts(function, call) for function in callables[called[1]]):
                wrong.append(span)
    return wrong


def wrong_commands(text):
    """Return the command lines and flags in a page that the command would refuse."""
    wrong = []
    joined = text.replace("\\\n", " ")
    for line in re.findall(
        r"(?:^kappa-lens|`kappa-lens|-m kappa_lens) ([a-z][^`\n]*)", joined, re.M
    ):
        words = shlex.split(line, comments=True)
        try:
            if words[0] not in COMMANDS:
                wrong.append(line)
            elif words[1:]:  # A bare command only names itself, and may need arguments.
                app.parse_args(words, exit_on_error=False, print_error=False)
        except CycloptsError:
            wrong.append(line)

    known = set(OTHER_TOOLS_FLAGS)
    for command in COMMANDS:
        for argument in app[command].assemble_argument_collection():
            known.update(argument.names)
    # A benchmark's flags are its functions' parameters.
    for script in set(re.findall(r"benchmarks/\w+\.py", text)):
        for node in ast.walk(ast.parse((ROOT / script).read_text(encoding="utf-8"))):
            if isinstance(node, ast.arg):
                known.add("--" + node.arg.replace("_", "-"))
    flags = re.findall(r"(?<![\w-])--[a-z][\w-]*", text)
    return wrong + [flag for flag in flags if flag not in known]


def broken_paths(text):
    """Return the links and paths in a page that lead nowhere, from the root or the package."""
    links = re.findall(r"\]\((?!https:)([^)#]+)", text)
    paths = [span for span in code_spans(text) if re.fullmatch(r"[\w.]+/[\w/.]*", span)]
    return [
        path
        for path in links + paths
        if not (ROOT / path).exists() and not (ROOT / "kappa_lens" / path).exists()
    ]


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
    "page", [page for page in MANUAL if examples(page)], ids=lambda page: page.stem
)
def test_the_pages_examples_run(page, model, study, tmp_path, monkeypatch):
    names = {"kl": kl, "model": model, "questions": tiny.questions(16), "study": study}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kl, "load_model", lambda name: model)
    monkeypatch.setattr(kl, "load_questions", partial(kl.load_questions, limit=16))
    # Both need a browser.
    monkeypatch.setattr(go.Figure, "show", lambda figure: None)
    monkeypatch.setattr("kaleido.calc_fig_sync", lambda figure, **options: b"")
    names["tokens"] = torch.tensor(study.activations.tokens[:1])
    for block in examples(page):
        exec(block, names)


def test_the_names_that_pages_and_messages_use_are_exported():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("kappa_lens/**/*.py")]
    names = set(re.findall(r"\bkl\.(\w+(?:\.\w+)*)", "\n".join([*PAGES.values(), *sources])))
    assert len(names) > 20
    for name in names:
        attrgetter(name)(kl)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_the_calls_keywords_and_attributes_in_the_prose_exist(page):
    assert wrong_python(PAGES[page]) == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_the_commands_and_flags_that_pages_show_are_accepted(page):
    assert wrong_commands(PAGES[page]) == []


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md"])
def test_links_and_paths_outside_the_manual_lead_somewhere(name):
    assert broken_paths(PAGES[ROOT / name]) == []


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        (wrong_python, "`kl.collect(model, fast=False)`", "`kl.collect(model, quick=False)`"),
        (wrong_python, "`run_study(first_layers=)`", "`fit_probes(first_layers=)`"),
        (wrong_python, "`load_edit(path)`", "`load_edit(path, model, name)`"),
        (wrong_python, "`bands=True`", "`ribbons=True`"),
        (wrong_python, "`study.layers`", "`study.floors`"),
        (wrong_commands, "`kappa-lens run`", "`kappa-lens walk`"),
        (wrong_commands, "`kappa-lens run --folds 5`", "`kappa-lens cache --folds 5`"),
        (wrong_commands, "kappa-lens cache clear", "kappa-lens cache empty"),
        (wrong_commands, "`--folds`", "`--pleats`"),
        (broken_paths, "`tests/tiny.py`, `utils/errors.py`", "`_engine/engine.py`"),
        (broken_paths, "[files](docs/files.md#csv-files)", "[files](docs/folders.md)"),
    ],
)
def test_the_checks_notice_a_mistake(check, right, wrong):
    assert check(right) == []
    assert check(wrong) != []


def test_what_the_functions_hand_over_has_an_exported_type(study):
    kappa, rows = study.edits["kappa-3"], study.activations
    mlp = kl.fit_probes(rows, mlp=True, progress=False).knowledge
    handed = [kl.load_questions("demo"), rows.prompts[0], study.probes.knowledge[0], mlp]
    handed += [kappa.readers[0], kappa.steps[0], study.edits["caa"], study.edits["kappa-portable"]]
    for value in handed:
        assert getattr(kl, type(value).__name__) is type(value)


def test_the_package_is_marked_as_typed():
    assert resources.files(kl).joinpath("py.typed").is_file()


def test_every_library_that_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    # An error tells the user to install peft where an adapter needs it.
    lines = [*project["dependencies"], *extras["harness"], *extras["images"], "peft"]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}

    imported = set()
    for path in ROOT.glob("kappa_lens/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    libraries = imported - sys.stdlib_module_names - {"kappa_lens"}
    assert "traitlets" in libraries
    distributions = metadata.packages_distributions()
    for library in libraries:
        assert declared & set(map(canonicalize_name, distributions[library])), library


def test_the_api_page_lists_every_export():
    assert set(kl.__all__) <= set(re.findall(r"`(\w+)[`(]", PAGES[DOCS / "api.md"]))


def test_the_citation_names_this_version():
    assert f"\nversion: {kl.__version__}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
