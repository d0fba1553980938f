import gc
import os
import warnings
from dataclasses import replace

import pytest
import tiny
import torch

import kappa_lens as kl
from kappa_lens.data import general
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.model import Model

# Tiny models gain nothing from threads, and lose much when the cores are busy.
torch.set_num_threads(1)
# With the cache on, a test that compares two runs would compare one run with itself.
os.environ["KAPPA_LENS_NO_CACHE"] = "1"
# Neither pays on tiny models and short texts.
os.environ["KAPPA_LENS_ONEDNN"] = "0"
os.environ["TOKENIZERS_PARALLELISM"] = "false"


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of the long tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        marker = item.get_closest_marker("exhaustive")
        is_left_out = marker and not any(kept in item.name for kept in marker.args)
        if is_left_out and not config.getoption("exhaustive"):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))


def pytest_collection_finish():
    """Otherwise the collector keeps walking through everything that PyTorch has imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def usual_kernels_for_real_models(request, monkeypatch):
    if request.node.get_closest_marker("real_model"):
        monkeypatch.delenv("KAPPA_LENS_ONEDNN")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["KAPPA_LENS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def small_general_set():
    whole = general.general_questions()
    with tiny.small_general_set():
        yield whole


@pytest.fixture
def whole_general_set(small_general_set, monkeypatch):
    monkeypatch.setattr(general, "general_questions", lambda: small_general_set)


@pytest.fixture
def general_set_for_harm_alone(monkeypatch):
    """A random model wins or loses there by luck, and a loss would veto the portable edit."""
    tested = [question for question in general.general_questions() if question.split == "test"]
    monkeypatch.setattr(general, "general_questions", lambda: tested)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache that is switched on."""
    monkeypatch.delenv("KAPPA_LENS_NO_CACHE")
    monkeypatch.setenv("KAPPA_LENS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def ran(monkeypatch):
    """The shapes of the token batches that go through any model."""
    shapes, run = [], Model.run
    monkeypatch.setattr(
        Model,
        "run",
        lambda self, tokens, *a, **k: shapes.append(tokens.shape) or run(self, tokens, *a, **k),
    )
    return shapes


@pytest.fixture
def runs(monkeypatch):
    """The prompts that get a whole pass, as often as they do."""
    prompts, run = [], Batch.run
    monkeypatch.setattr(
        Batch, "run", lambda self, *a: prompts.extend(self.prompts) or run(self, *a)
    )
    return prompts


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(
    scope="session", params=["bridge", "hooked"] if tiny.HAS_HOOKED_TRANSFORMER else ["bridge"]
)
def model(request, model_folder):
    """A tiny Llama, in each generation that is installed."""
    return tiny.hooked() if request.param == "hooked" else kl.load_model(model_folder, device="cpu")


@pytest.fixture(scope="session")
def activations(model):
    return kl.collect(model, tiny.questions(), progress=False)


@pytest.fixture(scope="session")
def probes(activations):
    return kl.fit_probes(activations, progress=False)


@pytest.fixture(scope="session")
def kappa(probes, activations):
    return kl.fit_kappa(probes, layers=[1, 2], alpha=3, beta=1)


@pytest.fixture(scope="session")
def study(model):
    with warnings.catch_warnings(action="ignore", category=kl.KappaLensWarning):
        return kl.run_study(model, tiny.questions(40), progress=False)


@pytest.fixture(scope="session")
def portable(study):
    """At a fixed strength, since on a random model validation may choose no edit."""
    return replace(study.edits["kappa-portable"], alpha=3.0)
