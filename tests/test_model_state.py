"""The model is what it seems, and stays so among threads and after Ctrl-C."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import safetensors.torch
import tiny
import torch
from command import main
from torch.testing import assert_close

import kappa_lens as kl

QUESTIONS = tiny.questions(8)


def collect(model, questions=QUESTIONS, **settings):
    return kl.collect(model, questions, progress=False, **settings)


def rewrite(folder, rename):
    weights = safetensors.torch.load_file(path := folder / "model.safetensors")
    renamed = {rename(name): tensor.clone() for name, tensor in weights.items() if rename(name)}
    safetensors.torch.save_file(renamed, path, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: None if "2.mlp.up" in name else name, r"lacks 1 of .*2\.mlp\.up_proj"),
        (lambda name: f"module.{name}", "lacks 39 of .* holds 39 that"),
    ],
)
def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path, rename, message):
    folder = rewrite(tiny.save(tmp_path), rename)
    with pytest.raises(kl.KappaLensError, match=message):
        kl.load_model(folder)
    assert main(["run", "--model", str(folder), "--out", str(tmp_path / "out")]) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="alike in both generations")
@pytest.mark.parametrize(("fault", "message"), [("missing", "lacks 1 of"), ("NaN", "gave NaN")])
def test_the_harness_scores_no_broken_model(kappa, tmp_path, capsys, fault, message):
    weights = safetensors.torch.load_file(path := tiny.save(tmp_path) / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    broken = weights.pop("model.norm.weight") * torch.nan
    weights |= {"model.norm.weight": broken} if fault == "NaN" else {}
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    kappa.save(edit := tmp_path / "edit")
    flags = ["--kappa", str(edit), "--model", str(tmp_path), "--data", "demo", "--limit", "2"]
    assert main(["harness", *flags]) == 1
    assert message in capsys.readouterr().err


def test_weights_that_the_model_passes_over_are_warned_of(tmp_path):
    tiny.save(tmp_path)
    tiny.hugging_face(num_hidden_layers=3).config.save_pretrained(tmp_path)
    with pytest.warns(kl.KappaLensWarning, match=r"9 that the model does not use.*layers\.3"):
        kl.load_model(tmp_path)


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.original_model, lambda m: m.blocks[1]])
def test_dropout_is_off_while_collecting_and_then_as_it_was(tmp_path, part):
    model = kl.load_model(tiny.save(tmp_path, "gpt2"))
    expected = collect(model)
    part(model).train()
    modes = [module.training for module in (*model.modules(), *model.original_model.modules())]
    assert collect(model).residuals.equal(expected.residuals)
    assert modes == [m.training for m in (*model.modules(), *model.original_model.modules())]


@pytest.mark.parametrize("start", [None, 20])
def test_threads_inside_one_applied_each_get_their_own_edit(model, probes, activations, start):
    kappa, prompts = kl.fit_kappa(probes, layers=[1, 2, 3], alpha=5), activations.tokens[:40:20]
    meeting = threading.Barrier(2, timeout=30)

    def wait_for_the_other(residual, hook):
        meeting.wait()

    in_step = [("blocks.2.hook_resid_mid", wait_for_the_other)]

    def logits(tokens):
        with torch.no_grad():
            return model(torch.tensor([tokens]))[0, -1]

    with kappa.applied(model, start=start):
        expected = list(map(logits, prompts))
        with model.hooks(fwd_hooks=in_step), ThreadPoolExecutor(2) as pool:
            assert_close(list(pool.map(logits, prompts)), expected)


def meanwhile(monkeypatch, action, nth=12):
    """Starts `action` in another thread in the middle of a pass, and gives it time to act."""
    calls, silu, pool = [], torch.nn.functional.silu, ThreadPoolExecutor(1)
    started = []

    def counted(*arguments, **settings):
        calls.append(None)
        if len(calls) == nth:
            started.append(future := pool.submit(action))
            done = threading.Event()
            future.add_done_callback(lambda _: done.set())
            done.wait(0.5)
        return silu(*arguments, **settings)

    monkeypatch.setattr(torch.nn.functional, "silu", counted)
    return started


@pytest.mark.usefixtures("cache_folder")
def test_another_threads_edit_never_reaches_the_cache(model_folder, kappa, monkeypatch):
    model, finished = kl.load_model(model_folder), threading.Event()
    questions = tiny.questions(60)

    def edit_for_a_while():
        with kappa.applied(model):
            finished.wait(30)

    started = meanwhile(monkeypatch, edit_for_a_while, nth=17)
    try:
        with pytest.raises(kl.KappaLensError, match=r"hooks changed.*another thread"):
            collect(model, questions)
    finally:
        finished.set()
    started[0].result()
    fresh = kl.load_model(model_folder)
    expected = collect(fresh, questions, cache=False).residuals
    assert_close(collect(fresh, questions).residuals, expected, atol=1e-4, rtol=1e-4)


def test_another_threads_pass_during_ours_is_refused_on_both_sides(model_folder, monkeypatch):
    model = kl.load_model(model_folder)
    started = meanwhile(monkeypatch, lambda: model(torch.tensor([[5, 6, 7]])), nth=14)
    with pytest.raises(kl.KappaLensError, match="Another thread"):
        collect(model)
    assert isinstance(started[0].exception(), kl.KappaLensError)


def test_two_threads_may_collect_at_once(model):
    sets = tiny.questions(16), tiny.questions(32)[16:]
    expected = [collect(model, questions).residuals for questions in sets]
    with ThreadPoolExecutor(2) as pool:
        found = [rows.residuals for rows in pool.map(lambda q: collect(model, q), sets)]
    assert_close(found, expected, atol=0, rtol=0)


def attached(model):
    modules = [*model.modules(), *getattr(model, "original_model", model).modules()]
    return [
        (
            *m._forward_hooks,
            *m._forward_pre_hooks,
            *vars(m).get("fwd_hooks", ()),
            vars(m).get("forward"),
            m.training,
        )
        for m in modules
    ]


def lines_run(call, stop_at=None):
    """Counts the lines of `call` that handle hooks, and presses Ctrl-C at one of them."""
    lines = itertools.count(1)

    def count(frame, event, _):
        if event == "line" and next(lines) == stop_at:
            raise KeyboardInterrupt
        return count

    def watch(frame, *_):
        names = (
            "add_hook",
            "register",
            "hooks_context",
            "run",
            "set",
            "hold",
            "end",
            "exit",
            "remove",
        )
        return count if any(name in frame.f_code.co_name for name in names) else None

    sys.settrace(watch)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(lines) - 1


@pytest.mark.parametrize("moments", [20, pytest.param(70, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_moment_leaves_the_model_as_it_was(model, moments, monkeypatch):
    monkeypatch.setenv("KAPPA_LENS_ONEDNN", "1")

    def call():
        return collect(model, QUESTIONS[:1])

    expected, before, total = call(), attached(model), lines_run(call)
    for line in range(1, total, total // moments):
        with suppress(KeyboardInterrupt), torch.enable_grad():
            lines_run(call, line)
        assert attached(model) == before, line
        assert not torch._C._is_torch_function_mode_enabled(), line
    assert call().residuals.equal(expected.residuals)


def test_a_subject_notices_other_hooks_and_weights_under_hooks(model_folder):
    model = kl.load_model(model_folder)
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", lambda x, hook: 2 * x)]):
        subject = kl.experiments.Subject(model, tiny.questions(16), progress=False)
        model.add_hook("blocks.2.hook_resid_post", lambda x, hook: -x)
        with pytest.raises(kl.KappaLensError, match="changed since this Subject"):
            kl.experiments.gap(subject)
        subject = kl.experiments.Subject(model, tiny.questions(16), progress=False)
        model.W_E.data[5] += 1
        with pytest.raises(kl.KappaLensError, match="changed since this Subject"):
            kl.experiments.gap(subject)
