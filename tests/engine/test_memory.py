"""Results do not depend on how much memory there is."""

import copy
import errno
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.engine import load
from kappa_lens.engine.batches.batch import Reuse
from kappa_lens.engine.model import Model
from kappa_lens.probing.fit_site import FitSite
from kappa_lens.study.portable.option_reader import OptionTokens, fit_reader
from kappa_lens.utils.disk import storage
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.memory import Budget

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
QUESTIONS = tiny.questions(16)


def run_study(model, **settings):
    settings = {"alphas": [3], "betas": [0], "controls": False, "progress": False} | settings
    return kl.run_study(model, QUESTIONS, **settings)


@pytest.mark.parametrize("shape", [(9, 3, 5), (9, 3, 2, 4)])
def test_a_stack_on_disk_reads_like_a_tensor(shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    stack = ActivationStore.zeros(shape, Budget(0))
    assert not isinstance(stack.source, torch.Tensor)
    for rows in ([7, 8, 2], [0, 1, 3, 4, 6]):
        stack[rows] = values[rows]
    values[5] = 0
    assert stack.whole().equal(values)
    part = stack.select([8, 0, 1, 5]).only(range(1, stack.shape[1])).select([0, 2, 3])
    assert part.layer(-1).equal(values[[8, 1, 5], 2])
    assert copy.deepcopy(part).whole().equal(values[[8, 1, 5], 1:])
    assert stack.select([]).layer(0).shape == (0, *shape[2:])
    stack.layer(0).zero_()
    assert stack.whole().equal(values)


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_readers_fit_holds_about_three_copies_of_one_layer():
    layer_mib, shape = 128, (4096, 2, 4, 2, 1024)  # prompt, layer, option, token, d
    residuals = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    prompts = [SimpleNamespace(option_ids=range(4), answer=n % 4) for n in range(4096)]
    rows = OptionTokens(prompts, [0, 1], ActivationStore.of(residuals), torch.zeros(4096, 4))
    before = reset_peak()
    fit_reader([rows], [rows.select(range(8))], FitSite())
    assert peak_mib() - before < 4 * layer_mib


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_store_on_disk_is_read_and_saved_without_becoming_resident(tmp_path):
    store = ActivationStore.zeros((1024, 32, 2048), Budget(0))  # 256 MiB
    before = reset_peak()
    for rows in torch.arange(1024).split(16):
        store[rows.tolist()] = torch.ones(16, 32, 2048)
    assert all(store.layer(layer).eq(1).all() for layer in range(32))
    write_file(tmp_path / "study", storage.pieces("study", {}, {"residuals": store}))
    assert peak_mib() - before < 128
    (tmp_path / "study").unlink()


def test_a_disk_that_fills_after_the_store_was_made_is_an_error():
    resource = pytest.importorskip("resource")
    store = ActivationStore.zeros((8, 2, 1024), Budget(0))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(kl.KappaLensError, match="fit neither the memory budget nor"):
            store[[7]] = torch.ones(1, 2, 1024)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_budget_is_given_back_when_its_holder_goes():
    budget = Budget(400 / 2**30)
    first = ActivationStore.zeros((10, 2, 4), budget)
    assert isinstance(first.source, torch.Tensor)
    assert not isinstance(ActivationStore.zeros((10, 2, 4), budget).source, torch.Tensor)
    del first
    assert isinstance(ActivationStore.zeros((10, 2, 4), budget).source, torch.Tensor)


def test_a_study_without_memory_never_loads_all_layers_and_finds_the_same(model, monkeypatch):
    expected = run_study(model, controls=True)
    monkeypatch.setattr(
        ActivationStore, "whole", lambda self: pytest.fail("all layers were loaded")
    )
    found = run_study(model, controls=True, memory=0)
    assert not isinstance(found.activations._stack.source, torch.Tensor)
    assert tiny.findings(found.results) == tiny.findings(expected.results)


@pytest.mark.parametrize(("settings", "passes"), [({}, 1), ({"memory": 0}, 2)])
def test_validation_runs_once_if_it_fits(model, runs, settings, passes):
    validation = run_study(model, first_layers=[1, 2], **settings).activations.split("validation")
    assert min(runs.count(prompt) for prompt in validation.prompts) == passes


def test_an_edit_earlier_than_what_was_kept_is_still_exact(model):
    found, expected = (run_study(model, first_layers=[0], memory=memory) for memory in (1, 0))
    assert tiny.findings(found.results) == tiny.findings(expected.results)


def test_a_kept_batch_serves_only_edits_that_it_can():
    kept = Reuse(2, {3: 5})
    assert kept.covers(Reuse(2, {0: 1, 3: 5}))
    assert not kept.covers(Reuse(1, {}))
    assert not kept.covers(Reuse(2, {2: 5}))


def limit_tokens(monkeypatch, most, error):
    run = Model.run

    def limited(self, tokens, *arguments, **settings):
        if tokens.numel() > most:
            raise error
        return run(self, tokens, *arguments, **settings)

    monkeypatch.setattr(Model, "run", limited)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")],
)
@pytest.mark.exhaustive("error0")
def test_batches_shrink_when_memory_runs_out(model, monkeypatch, error):
    expected = run_study(model)
    limit_tokens(monkeypatch, 200, error)
    found = run_study(model)
    assert any("smaller batches" in warning for warning in found.warnings)
    assert_close(found.activations.residuals, expected.activations.residuals, atol=1e-4, rtol=1e-4)
    assert found.sweep["kld"].tolist() == pytest.approx(expected.sweep["kld"].tolist(), abs=0.02)


def test_generation_splits_a_batch_that_does_not_fit(model, kappa, monkeypatch):
    def texts():
        return kl.generate(model, kappa, QUESTIONS[:6], max_new_tokens=4, progress=False)

    expected = texts()
    limit_tokens(monkeypatch, 100, MemoryError())
    assert texts()["edited_text"].equals(expected["edited_text"])


@pytest.mark.parametrize("fast", [True, False])
def test_a_prompt_that_cannot_fit_is_named(model, monkeypatch, fast):
    limit_tokens(monkeypatch, 10, MemoryError())
    with pytest.raises(kl.KappaLensError, match=r"single prompt of \d+ tokens \(question q"):
        kl.collect(model, QUESTIONS, fast=fast, progress=False)


def test_other_errors_are_not_taken_for_lack_of_memory(model, monkeypatch):
    limit_tokens(monkeypatch, 10, RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        kl.collect(model, QUESTIONS, fast=False, progress=False)


def test_no_room_on_disk_either_names_both_fixes(model, monkeypatch):
    def refuse(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(kl.KappaLensError, match=r"No space left.*--memory.*KAPPA_LENS_CACHE"):
        kl.collect(model, QUESTIONS, memory=0, progress=False)


@pytest.mark.parametrize("memory", [-1, float("nan"), "2GB"])
def test_a_bad_budget_is_refused(model, memory):
    with pytest.raises(kl.KappaLensError, match="number of GiB"):
        kl.collect(model, QUESTIONS, memory=memory)


@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="offloading needs TransformerLens 4")
@pytest.mark.exhaustive
def test_a_model_that_is_split_over_places_gives_the_same_study(model_folder):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu"
    )
    places |= {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(tiny.DEPTH)}
    split = kl.load_model(model_folder, device=places)
    assert any(parameter.is_meta for parameter in split.original_model.parameters())
    found, expected = run_study(split), run_study(kl.load_model(model_folder))
    assert not any("slower" in warning for warning in found.warnings)
    assert found.sweep["kld"].tolist() == pytest.approx(expected.sweep["kld"].tolist(), abs=0.02)


def test_reduced_precision_is_chosen_by_measuring_and_never_silently(model_folder, monkeypatch):
    assert load.bfloat16_speedup("cpu") > 0
    monkeypatch.setattr(load, "bfloat16_speedup", lambda device: 1.2)
    assert kl.load_model(model_folder, dtype="auto").W_E.dtype == torch.float32
    monkeypatch.setattr(load, "bfloat16_speedup", lambda device: 2.0)
    with pytest.warns(kl.KappaLensWarning, match="Using bfloat16, which multiplies 2.0×"):
        model = kl.load_model(model_folder, dtype="auto")
    assert any("ran in bfloat16" in warning for warning in run_study(model).warnings)
