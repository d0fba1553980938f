"""The cache spares work, and no change or accident makes it give a wrong result."""

import errno
import functools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from command import main
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.maths import softmax
from kappa_lens.utils.disk import shards
from kappa_lens.utils.disk.cache import cache_limit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache_folder")]
QUESTIONS = tiny.questions(16)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def collect(model, questions=QUESTIONS, **settings):
    return kl.collect(model, questions, progress=False, **settings)


def run_study(model, questions=QUESTIONS, **settings):
    return kl.run_study(model, questions, alphas=[3], betas=[0], progress=False, **settings)


def stored(folder):
    return sorted(folder.rglob("*.safetensors"))


def test_a_second_collection_runs_nothing_even_in_a_reloaded_model(model_folder, ran):
    first = collect(kl.load_model(model_folder))
    ran.clear()
    second = collect(kl.load_model(model_folder))
    assert not ran
    for name in ("residuals", "option_logits", "option_ids", "option_mass", "lens_logits"):
        assert getattr(second, name).equal(getattr(first, name))


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_a_second_study_runs_nothing_and_gives_the_same_results(model, ran):
    questions = [*QUESTIONS, kl.Question(**vars(QUESTIONS[0]) | {"id": "twin"})]
    first = run_study(model, questions)
    ran.clear()
    second = run_study(model, questions)
    assert not ran
    assert tiny.findings(second.results) == tiny.findings(first.results)
    assert second.predictions.equals(first.predictions)


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_a_study_without_controls_runs_nothing_after_a_whole_one(model, ran):
    run_study(model, portable=False)
    ran.clear()
    found = run_study(model, portable=False, controls=False)
    assert not ran
    fresh = run_study(model, portable=False, controls=False, cache=False)
    assert found.methods["accuracy"].equals(fresh.methods["accuracy"])
    assert found.methods["edit_norm"].tolist() == pytest.approx(
        fresh.methods["edit_norm"].tolist(), nan_ok=True, rel=1e-4
    )


def test_probes_are_fitted_once_and_again_for_any_other_input(model, monkeypatch):
    fits, minimise = [], softmax._minimise
    monkeypatch.setattr(softmax, "_minimise", lambda *given: fits.append(1) or minimise(*given))

    def fitted(rows, **settings):
        fits.clear()
        return kl.fit_probes(rows, progress=False, **settings), bool(fits)

    rows = collect(model, options=True)
    (first, was_fitted), (second, was_fitted_again) = fitted(rows), fitted(rows)
    assert (was_fitted, was_fitted_again) == (True, False)
    assert second.knowledge.weight.equal(first.knowledge.weight)
    assert second.to_frame().equals(first.to_frame())

    answers = rows.answers.clone()
    answers[rows.rows("train")[0]] = 1 - answers[rows.rows("train")[0]].clamp(max=1)
    changed, was_fitted = fitted(replace(rows, answers=answers))
    assert was_fitted
    assert not changed.knowledge.weight.equal(first.knowledge.weight)
    assert fitted(rows, recipe="paper")[1]
    assert fitted(collect(model, options=True, cache=False))[1]


def test_ordinary_use_of_the_model_does_not_empty_its_cache(model_folder, ran):
    collect(model := kl.load_model(model_folder))
    model.run_with_cache(torch.tensor([[5, 6]]))
    model.original_model(torch.tensor([[5, 6]]), output_hidden_states=True)
    ran.clear()
    collect(model)
    assert not ran


def test_only_new_questions_are_run(model, runs):
    collect(model, QUESTIONS[:12])
    runs.clear()
    found = collect(model)
    seen = {prompt.question.id for prompt in runs}
    checked = 1 if hasattr(model, "original_model") else 2  # a fast path is first tried on these
    assert len(seen - {question.id for question in QUESTIONS[12:]}) <= checked
    assert_close(found.residuals, collect(model, cache=False).residuals, **CLOSE)


def double(module, inputs, output):
    return 2 * output


def set_epsilon(model):
    model.blocks[0].ln1.original_component.variance_epsilon = 0.5


def patch_forward(model):
    mlp = model.blocks[1].mlp.original_component
    forward = mlp.forward
    mlp.forward = functools.wraps(forward)(lambda hidden: 2 * forward(hidden))


CHANGES = {
    "weight": lambda m: m.blocks[1].mlp.out.original_component.weight.data[3, 5].add_(1),
    "dtype": lambda m: m.to(torch.float64),
    "lens hook": lambda m: m.add_hook("blocks.1.hook_resid_post", lambda x, hook: 2 * x),
    "torch hook": lambda m: m.blocks[1].mlp.register_forward_hook(double),
    "patched method": patch_forward,
    "setting": set_epsilon,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_never_reads_the_old_results(model_folder, change):
    model = kl.load_model(model_folder)
    before = collect(model)
    CHANGES[change](model)
    after = collect(model)
    assert not after.residuals.equal(before.residuals)
    assert after.residuals.equal(collect(model, cache=False).residuals)
    assert collect(kl.load_model(model_folder)).residuals.equal(before.residuals)


@pytest.mark.parametrize(
    "settings",
    [
        {"hook_point": "resid_mid"},
        {"position": -2},
        {"prompt_format": kl.PromptFormat(instruction="Choose.")},
        {"fwd_hooks": [("blocks.1.hook_resid_post", lambda x, hook: 2 * x)]},
    ],
)
def test_changed_settings_never_read_the_old_results(model, settings):
    collect(model)
    expected = collect(model, cache=False, **settings)
    assert collect(model, **settings).residuals.equal(expected.residuals)


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_a_corrected_answer_key_is_not_scored_with_the_old_edits(model):
    run_study(model)
    shifted = [
        kl.Question(q.text, q.options, (q.answer + 1) % len(q.options), id=q.id) for q in QUESTIONS
    ]
    found, expected = run_study(model, shifted), run_study(model, shifted, cache=False)
    assert_close(found.edits["caa"].vector, expected.edits["caa"].vector, **CLOSE)
    assert found.sweep["kld"].tolist() == pytest.approx(expected.sweep["kld"].tolist(), abs=0.02)


@pytest.mark.parametrize("change", ["weight", "lens hook"])
def test_a_subject_refuses_a_model_that_has_changed_under_it(model_folder, change):
    subject = kl.experiments.Subject(model := kl.load_model(model_folder), QUESTIONS)
    CHANGES[change](model)
    with pytest.raises(kl.KappaLensError, match="changed since this Subject"):
        kl.experiments.gap(subject)


def test_a_users_own_edit_is_always_run(model):
    class Push(kl.Edit):
        layers = (1,)

        def shift(self, layer, residual, n_options, state):
            return strength * residual.flip(-1)

    probes, found = kl.fit_probes(collect(model), progress=False), []
    for strength in (1, 5):  # noqa: B007
        frame = kl.evaluate(model, {"p": probes, "push": Push()}, QUESTIONS, progress=False)
        found.append(frame["kld"].iloc[-1])
    assert found[0] != found[1]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + b"garbage!!"]
)
def test_a_damaged_shard_is_dropped_and_made_again(model, cache_folder, damage, ran):
    first = collect(model)
    (path,) = stored(cache_folder)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(kl.KappaLensWarning, match="damaged file in the cache"):
        assert collect(model).residuals.equal(first.residuals)
    ran.clear()
    collect(model)
    assert not ran


def test_a_full_disk_costs_only_the_caching(model, cache_folder, monkeypatch):
    collect(model, QUESTIONS[:8])
    earlier, open_file = stored(cache_folder), Path.open

    def fill_up(path, mode="r", *arguments, **settings):
        if mode != "wb":
            return open_file(path, mode, *arguments, **settings)
        with open_file(path, mode) as file:
            file.write(b"the beginning")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "open", fill_up)
    with pytest.warns(kl.KappaLensWarning, match=r"could not be written \(No space left"):
        found = collect(model)
    assert_close(found.residuals, collect(model, cache=False).residuals, **CLOSE)
    assert [path for path in cache_folder.rglob("*") if path.is_file()] == earlier


def test_the_cache_leaves_room_for_the_results(model, cache_folder, monkeypatch):
    monkeypatch.setattr(shards, "_SPARE_DISK", 2**60)
    with pytest.warns(kl.KappaLensWarning, match="nearly full"):
        collect(model)
    assert not stored(cache_folder)


def test_clearing_during_a_run_loses_nothing(model, cache_folder):
    expected = collect(model)
    on_disk = collect(model, memory=0)
    shutil.rmtree(cache_folder)
    assert on_disk.residuals.equal(expected.residuals)


def test_the_command_shows_and_clears_only_what_is_ours(model_folder, cache_folder, capsys):
    collect(kl.load_model(model_folder))
    theirs = cache_folder / "activations" / "my-experiment" / "notes.txt"
    theirs.parent.mkdir()
    theirs.write_text("mine")
    assert main(["cache"]) == 0
    assert "MiB  tiny  float32" in capsys.readouterr().out
    assert main(["cache", "clear", "--model", "another"]) == 1
    assert stored(cache_folder)
    assert main(["cache", "clear"]) == 0
    assert not stored(cache_folder)
    assert theirs.exists()


def test_a_killed_runs_draft_is_removed_once_it_is_old(model, cache_folder):
    collect(model)
    old, recent = (stored(cache_folder)[0].with_name(f".{name}.tmp") for name in ("old", "recent"))
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    collect(model, tiny.questions(20))
    assert (old.exists(), recent.exists()) == (False, True)


def test_it_has_a_bound_by_default(monkeypatch):
    monkeypatch.delenv("KAPPA_LENS_CACHE_GIB", raising=False)
    assert cache_limit() == 20 * 2**30


def test_it_keeps_to_its_bound_and_drops_what_was_used_longest_ago(
    model, cache_folder, runs, monkeypatch
):
    def passes(number):
        before = len(runs)
        kl.collect(model, [kl.Question(f"Is it {number}?", ["a", "b"])], progress=False)
        return len(runs) - before

    assert passes(1)
    (shard,) = cache_folder.rglob("*.safetensors")
    (mine := shard.with_name("mine.txt")).write_bytes(b"0" * 10**5)
    monkeypatch.setenv("KAPPA_LENS_CACHE_GIB", str(2.5 * shard.stat().st_size / 2**30))
    assert [bool(passes(number)) for number in (2, 1, 3, 1, 2)] == [True, False, True, False, True]
    assert len(list(cache_folder.rglob("*.safetensors"))) == 2
    assert mine.exists()
    monkeypatch.setenv("KAPPA_LENS_CACHE_GIB", "lots")
    with pytest.raises(kl.KappaLensError, match="give a number of GiB"):
        passes(1)
