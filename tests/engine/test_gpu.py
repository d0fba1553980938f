"""Every public call that takes a model, on pretended GPUs and any real one, against the CPU."""

import inspect
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pandas as pd
import pretend_gpu
import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.edits import loreft
from kappa_lens.edits.kappa import DEFAULT, kappa_candidates
from kappa_lens.engine import checkpoints
from kappa_lens.engine.batches import checks
from kappa_lens.engine.batches.planner import BatchPlanner
from kappa_lens.engine.batches.sizes import sizes_for
from kappa_lens.engine.cache.identity import model_fingerprint
from kappa_lens.engine.engine import Engine
from kappa_lens.engine.fast_paths import avoid_cudnn_attention
from kappa_lens.engine.model import Model
from kappa_lens.maths import mlp, softmax
from kappa_lens.utils.devices import cached_on_device, where_it_fits
from kappa_lens.utils.fingerprint import fingerprint
from kappa_lens.utils.patches import TemporaryPatches

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUESTIONS = tiny.questions(40)  # those of the `study` fixture
FEW, QUIET = QUESTIONS[:4], {"progress": False}
EVERY = QUIET | {"split": None}
GPU = torch.device("cuda", 0)
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")


def in_a_users_pass(model, study):
    tokens = torch.tensor([study.activations.tokens[0]]).to(model.W_E.device)
    edits = study.edits["kappa-3"], replace(study.edits["kappa-portable"], alpha=3.0)
    with torch.no_grad(), edits[0].applied(model), edits[1].applied(model, log=[]):
        return model(tokens)[0, -1].cpu()


def explored(model, study):
    explorer = kl.explore(model, study)
    explorer.alpha, explorer.heads = 2.0, [(3, 1)]
    return list(explorer.to_frames().values())


def studied(model, _):
    settings = {"alphas": [3], "betas": [0], "mlp": True, "label_free": True, "extras": "all"}
    with (
        patch.multiple(loreft, FEWEST_STEPS=8, RATES=[0.01]),
        patch.object(mlp, "_STEPS", 2),
        patch.object(softmax, "_MAX_STEPS", 2),  # the pretence makes every operation slow
    ):
        return kl.run_study(model, tiny.questions(24), **settings, **QUIET).activations.residuals


CALLS = {
    "ablate": lambda m, s: [
        kl.ablate(m, s, FEW, layers=[1, 3], approximate=rough, **EVERY) for rough in (False, True)
    ],
    "attribute_gap": lambda m, s: kl.attribute_gap(m, s.probes, FEW, layer=3, **EVERY),
    "collect": lambda m, s: kl.collect(m, FEW, options=True, **QUIET).option_layer(3),
    "evaluate": lambda m, s: kl.evaluate(m, s.edits["kappa-3"], FEW, **EVERY),
    "explore": explored,
    "generate": lambda m, s: kl.generate(m, s.edits["kappa-3"], FEW, max_new_tokens=3, **QUIET),
    "hooks": in_a_users_pass,
    "interchange": lambda m, s: kl.interchange(m, s, FEW, **EVERY),
    "measure_jacobian": lambda m, s: kl.measure_jacobian(m, FEW[:2], **QUIET),
    "patch_rotations": lambda m, s: kl.patch_rotations(m, s, FEW, **EVERY),
    "run_study": studied,
    "trace_question": lambda m, s: kl.trace_question(m, s.probes, FEW[0], edit=s.edits["kappa-3"]),
    "trace_reply": lambda m, s: kl.trace_reply(m, s.probes, FEW[0], edit=s.edits["kappa-3"]),
    "trace_tokens": lambda m, s: kl.trace_tokens(m, s.probes, FEW[0]),
    "fit_portable": lambda m, s: kl.fit_portable(m, QUESTIONS[:12], layers=[2], **QUIET).jacobian,
    "Subject": lambda m, s: kl.experiments.gap(kl.experiments.Subject(m, QUESTIONS[:12], **QUIET)),
}


@pytest.fixture
def gpus():
    with pretend_gpu.pretended() as mode:
        yield mode


def on_gpus(model, folder, count=1):
    is_bridge = hasattr(model, "adapter")
    twin = kl.load_model(folder, device="cpu") if is_bridge else tiny.hooked()
    return pretend_gpu.place(twin, range(count))


def assert_same(found, expected):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, atol=2e-3, rtol=2e-3)
    else:
        assert pretend_gpu.device_of(found) == found.device == pretend_gpu.CPU
        assert_close(found, expected, atol=2e-3, rtol=2e-3)


def test_no_call_that_takes_a_model_is_left_out():
    functions = {name: getattr(kl, name) for name in kl.__all__ if name != "Explorer"}
    functions = {name: f for name, f in functions.items() if inspect.isfunction(f)}
    taking = {name for name, f in functions.items() if "model" in inspect.signature(f).parameters}
    assert taking == set(CALLS) - {"hooks", "Subject"}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_same_on_one_gpu_and_on_two(model, model_folder, study, name):
    expected = CALLS[name](model, study)
    # A `HookedTransformer` asks CUDA itself where to put each block.
    for count in (1, 2) if hasattr(model, "adapter") else (1,):
        placed = on_gpus(model, model_folder, count)
        with pretend_gpu.pretended() as gpus:
            found = CALLS[name](placed, study)
        assert gpus.waits["download"]
        assert_same(found, expected)


@needs_a_gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_same_on_a_real_gpu(model, model_folder, study, name):
    placed = kl.load_model(model_folder, device="cuda")
    if not hasattr(model, "adapter"):
        placed = tiny.hooked().to("cuda")
    assert_same(CALLS[name](placed, study), CALLS[name](model, study))


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=needs_a_gpu, id="real")])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.exhaustive("llama", "real")
def test_every_family_keeps_its_fast_paths_on_a_gpu(tmp_path, family, is_real):
    def steered(model):
        engine, edit = Engine(model, **QUIET), kl.SteeringVector(1, torch.ones(tiny.WIDTH), 1.0, 3)
        (outcome,) = engine.steer(engine.prompts(FEW[:2]), [edit], "")
        return outcome.option_logits, engine.notes

    expected, notes = steered(model := tiny.build("bridge", family, tmp_path))
    placed = kl.load_model(tmp_path, device="cuda") if is_real else pretend_gpu.place(model, [0])
    with nullcontext() if is_real else pretend_gpu.pretended():
        found, notes_there = steered(placed)
    assert notes_there == notes
    assert_same(found, expected)


def test_the_pretence_refuses_what_cuda_refuses(gpus):
    here, there = torch.ones(2), torch.ones(2).cuda()
    for mistake in (lambda: here + there, lambda: here[there.long()], lambda: there + there.to(1)):
        with pytest.raises(RuntimeError, match="device"):
            mistake()
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()


def test_a_sweep_waits_seldom_and_uploads_each_edit_once(model, model_folder, study):
    placed = on_gpus(model, model_folder)
    edits = [
        edit
        for count in (1, 3, 6)
        for edit in kappa_candidates(study.probes, DEFAULT, count, [0, 1, 2])
    ]
    edits += [replace(study.edits["kappa-portable"], alpha=alpha) for alpha in (1.0, 3.0, 10.0)]
    assert len(edits) > 100
    with pretend_gpu.pretended() as gpus:
        engine = Engine(placed, options=True, **QUIET)
        threes = [question for question in QUESTIONS if len(question.options) == 3]
        prompts = engine.prompts(threes[:8])
        engine.prepare(prompts, edits)
        engine.collect(prompts, keep=True)
        for some in (prompts[:12], prompts[12:]):
            engine.collect(some, keep=True)
            gpus.waits.clear()
            engine.steer(some, edits, "", paired=False)
            assert 0 < gpus.waits.total() < 100, gpus.waits
    uploads = Counter(id(tensor) for tensor, _ in gpus.uploads)
    assert {uploads[id(step.write)] for edit in edits[:-3] for step in edit.steps} == {1}


def test_an_edit_that_is_changed_in_place_is_uploaded_again(gpus):
    vector = torch.ones(3)
    assert cached_on_device(vector, GPU) is cached_on_device(vector, GPU)
    vector += 1
    assert cached_on_device(vector, GPU).tolist() == [2, 2, 2]


def test_probes_are_fitted_beside_the_model_or_else_on_the_cpu(model, model_folder, probes):
    placed = pretend_gpu.place(on_gpus(model, model_folder), [1])
    with pretend_gpu.pretended() as gpus:
        rows = kl.collect(placed, tiny.questions(), **QUIET)
        gpus.uploads.clear()
        fitted = [kl.fit_probes(rows, **QUIET)]
        assert {device.index for _, device in gpus.uploads} == {1}
        gpus.is_full = lambda tensor: True
        fitted.append(kl.fit_probes(rows, **QUIET))
    for found in fitted:
        assert_close(found.knowledge.weight, probes.knowledge.weight, atol=1e-2, rtol=1e-2)


def test_weights_are_hashed_where_they_lie(model, model_folder):
    placed = on_gpus(model, model_folder)
    with pretend_gpu.pretended() as gpus, torch.no_grad():
        before = model_fingerprint(Model(placed))
        assert gpus.downloaded_bytes < 0.01 * sum(weight.nbytes for weight in placed.parameters())
        assert model_fingerprint(Model(placed)) == before
        placed.W_E[7, 3] = placed.W_E[7, 3].nextafter(torch.tensor(9.0))
        assert model_fingerprint(Model(placed)) != before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_a_hash_on_the_gpu_sees_order_and_the_last_value(gpus, dtype):
    values = (torch.arange(70_001) % 251).to(dtype)
    swapped, last = values.clone(), values.clone()
    swapped[:4], swapped[4:8] = values[4:8], values[:4]
    last[-1] = 0
    variants = values, swapped, last, values.roll(2**16)
    assert len({fingerprint(variant.cuda()) for variant in variants}) == 4


def test_all_that_is_kept_on_a_gpu_shares_one_budget(model, model_folder):
    placed = on_gpus(model, model_folder)
    with pretend_gpu.pretended():
        budget, engines, rooms = sizes_for(Model(placed)).kept, [], []
        for _ in range(2):
            engines.append(engine := Engine(placed, **QUIET))
            engine.prepare(prompts := engine.prompts(FEW), [kl.SteeringVector(1, None, 1.0)])
            engine.collect(prompts, keep=True)
            rooms.append(budget.room)
    assert budget.total == pretend_gpu.FREE_BYTES / 2
    assert budget.total - rooms[1] == 2 * (budget.total - rooms[0]) > 0


def test_batches_grow_with_the_gpus_free_memory(model, model_folder, monkeypatch):
    found = []
    for free in (2**22, 2**34):
        monkeypatch.setattr(pretend_gpu, "FREE_BYTES", free)
        placed = on_gpus(model, model_folder)
        with pretend_gpu.pretended():
            found.append(sizes_for(Model(placed)))
    assert [(s.first_pass, s.replay, s.generation) for s in found] == [
        (1024, 512, 2048),
        (16384, 8192, 32768),
    ]


def test_cudnn_attention_is_off_for_our_passes_alone(model, model_folder):
    placed, seen = on_gpus(model, model_folder), set()
    placed.embed.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    with pretend_gpu.pretended():
        kl.collect(placed, FEW, **QUIET)
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_attention_comes_back_when_the_last_of_overlapping_passes_ends():
    first, second = TemporaryPatches(), TemporaryPatches()
    avoid_cudnn_attention(first)
    avoid_cudnn_attention(second)
    first.end()
    first.end()  # as after Ctrl-C
    is_on_meanwhile = torch.backends.cuda.cudnn_sdp_enabled()
    second.end()
    assert not is_on_meanwhile
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_full_gpu_is_recognised_by_cublass_words_too():
    def work(device, status):
        if device.type == "cuda":
            raise RuntimeError(f"CUDA error: {status} when calling `cublasCreate(handle)`")
        return device.type

    assert where_it_fits(partial(work, status="CUBLAS_STATUS_ALLOC_FAILED"), GPU) == "cpu"
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        where_it_fits(partial(work, status="CUBLAS_STATUS_INVALID_VALUE"), GPU)


def test_weights_are_read_straight_onto_the_gpu(model_folder, monkeypatch):
    def stop(*_, **settings):
        raise kl.KappaLensError(f"asked for {settings.get('device_map')}")

    monkeypatch.setattr(checkpoints, "_load_all_weights", stop)
    with pretend_gpu.pretended(), pytest.raises(kl.KappaLensError, match="asked for cuda:0"):
        kl.load_model(model_folder, device="cuda")


@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize(
    ("tf32", "error", "is_given_up"), [(False, 0.01, True), (True, 0.01, False), (True, 0.5, True)]
)
def test_fused_attention_may_round_under_tf32_and_its_loss_is_noted(
    model_folder, monkeypatch, is_packed, tf32, error, is_given_up
):
    fused = torch.nn.functional.scaled_dot_product_attention

    def inexact(*arguments, **settings):
        return fused(*arguments, **settings) * (1 + error)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", inexact)
    if not is_packed:
        monkeypatch.setattr(BatchPlanner, "try_packing", lambda planner: None)
    placed = pretend_gpu.place(kl.load_model(model_folder, device="cpu"), [0])
    with pretend_gpu.pretended(), patch.object(checks, "uses_tf32", lambda device: tf32):
        notes = kl.collect(placed, FEW[:3], **QUIET).warnings
    assert any(note.startswith("Fused attention gives other") for note in notes) == is_given_up
