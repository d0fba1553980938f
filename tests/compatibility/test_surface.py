"""A new run's files have all that docs/files.md names, and all that the stored samples have."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from compatibility.samples import write_samples
from safetensors import safe_open

from kappa_lens.report.folder import EXPERIMENTS, NAMES, check_writable

pytestmark = pytest.mark.slow
STORED = Path(__file__).with_name("stored")
FILES_PAGE = (Path(__file__).parents[2] / "docs/files.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


def key_paths(value):
    """Yield the path to every key of some JSON, such as ("methods", "gain")."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (key,)
            for path in key_paths(item):
                yield (key, *path)


def fields(file):
    """Return the paths to a file's keys, columns or tensors."""
    if file.suffix == ".json":
        return set(key_paths(json.loads(file.read_text(encoding="utf-8"))))
    if file.suffix == ".csv":
        return {(column,) for column in pd.read_csv(file)}
    with safe_open(file, "pt") as stored:
        metadata, tensors = stored.metadata(), stored.keys()
    description = json.loads(metadata["description"])
    return {(name,) for name in [*metadata, *tensors]} | set(key_paths(description))


def section(title):
    return FILES_PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def names_in(text):
    """Return the plain and dotted names that a piece of Markdown sets in code type."""
    return set(re.findall(r"`(?!kl\.)([a-z]\w*(?:\.\w+)*)`", text))


@pytest.mark.parametrize("release", sorted(folder.name for folder in STORED.iterdir()))
def test_no_key_or_column_of_an_earlier_release_is_lost(release, fresh):
    samples = [*(STORED / release).rglob("*.json"), *(STORED / release).rglob("*.csv")]
    assert samples
    for sample in samples:
        name = sample.relative_to(STORED / release)
        lost = fields(sample) - fields(fresh / name)
        # The manual promises a time for each stage, and names no stage.
        assert {path for path in lost if path[:-1] != ("timings",)} == set(), name


def test_the_results_have_the_keys_that_the_manual_names(fresh):
    found = fields(fresh / "results.json")
    methods = set(pd.read_csv(fresh / "predictions.csv"))
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", section("results.json"), re.MULTILINE)
    assert len(rows) > 10
    for key_cell, description in rows:
        keys = names_in(key_cell)
        assert keys <= {path[0] for path in found}
        inner_keys = {path[-1] for path in found if path[0] in keys}
        files = {name for name in names_in(description) if (fresh / name).exists()}
        assert names_in(description) - files - methods <= inner_keys


@pytest.mark.parametrize("name", ["predictions.csv", "doubt.csv"])
def test_the_tables_have_the_columns_that_the_manual_names(name, fresh):
    description = section("CSV files").split(f"`{name}`")[1].split(".csv`")[0]
    assert names_in(description)
    assert names_in(description) <= set(pd.read_csv(fresh / name))


@pytest.mark.parametrize(
    ("title", "name", "not_expected"),
    [
        # Only the authors' recipe has a span, and only an edit in the stream a Jacobian.
        ("kappa.safetensors", "kappa-3.safetensors", {"origin.span"}),
        ("kappa-portable.safetensors", "portable.safetensors", {"jacobian", "portable"}),
        ("Saved probes", "probes.safetensors", {"probes"}),
    ],
)
def test_the_saved_files_have_the_keys_that_the_manual_names(title, name, not_expected, fresh):
    found = {".".join(path) for path in fields(fresh / name)}
    found |= {key.split(".")[0] for key in found}
    assert names_in(section(title)) - not_expected <= found


@pytest.mark.parametrize("part", [".", "reproduction"])
def test_a_later_run_recognises_every_file_as_ours(part, fresh, tmp_path):
    folder = shutil.copytree(fresh / part, tmp_path / "results")
    names = [*NAMES, *(f"{name}.csv" for name in EXPERIMENTS)]
    assert sum((folder / name).exists() for name in names) >= 5
    check_writable(folder, names)
