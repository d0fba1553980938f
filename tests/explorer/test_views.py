"""The explorer and its plain functions, against whole passes under ordinary hooks."""

import json
from dataclasses import replace

import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.explorer import live_engine

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
CLOSE = {"atol": 1e-5, "rtol": 0}  # an edit may move the tiny model's probabilities by only 1e-4


def halve(residual, hook):
    return residual / 2


def likeliest(model, prompt, hooks):
    return tiny.last_logits(model, prompt.tokens, hooks).softmax(-1).topk(5).values


def probabilities(frame, stage):
    return torch.tensor(frame.query("stage == @stage")["probability"].tolist())


def greedy(model, prompt, hooks_at, limit):
    """A whole pass for each token."""
    tokens = list(prompt.tokens)
    for _ in range(limit):
        token = int(tiny.last_logits(model, tokens, hooks_at(len(prompt.tokens) - 1)).argmax())
        if token == model.tokenizer.eos_token_id:
            break
        tokens.append(token)
    return model.tokenizer.decode(tokens[len(prompt.tokens) :])


@pytest.mark.parametrize("fwd_hooks", [[], [("blocks.0.hook_resid_post", halve)]])
@pytest.mark.parametrize("method", ["kappa", "kappa-portable"])
@pytest.mark.parametrize(("layer", "heads"), [(1, []), (3, [(0, 2), (3, 1)]), (2, [(2, 0)])])
def test_a_setting_equals_a_whole_pass_under_its_hooks(
    model, study, method, layer, heads, fwd_hooks
):
    explorer = kl.explore(model, study, fwd_hooks=fwd_hooks)
    explorer.method = method
    explorer.layer, explorer.alpha, explorer.heads = layer, 3, heads
    prompt, frames = explorer.prompt, explorer.to_frames()
    before, after = (probabilities(frames["reply"], stage) for stage in ("before", "after"))
    assert_close(before, likeliest(model, prompt, fwd_hooks), **CLOSE)
    assert_close(after, likeliest(model, prompt, [*fwd_hooks, *explorer.hooks()]), **CLOSE)
    assert not torch.allclose(before, after, atol=3e-5)
    assert [share for _, share in explorer._edited["next"]] == pytest.approx(after.tolist())
    if not heads:
        given = {"edit": explorer.edit, "rotation": prompt.rotation, "fwd_hooks": fwd_hooks}
        plain = kl.trace_question(model, study.probes, explorer.question, options=True, **given)
        pd.testing.assert_frame_equal(frames["trace"], plain, atol=1e-3, rtol=0)
        plain = kl.trace_reply(model, study.probes, explorer.question, **given)
        pd.testing.assert_frame_equal(frames["reply"], plain, **CLOSE)


def test_a_head_that_is_switched_off_writes_nothing_at_the_prompts_last_token(model, study):
    def hooks_at(position):
        def silence(z, hook):
            z[:, position, 2] = 0

        return [("blocks.1.attn.hook_z", silence)]

    explorer = kl.explore(model, study)
    explorer.alpha, explorer.heads = 0, [[1, 2]]
    prompt, after = explorer.prompt, explorer.to_frames()["reply"].query("stage == 'after'")
    assert_close(probabilities(after, "after"), likeliest(model, prompt, hooks_at(-1)), **CLOSE)
    assert set(after["reply"]) == {greedy(model, prompt, hooks_at, 12)}
    with pytest.warns(kl.KappaLensWarning, match="cannot switch off heads"):
        assert not explorer.edit.layers


def test_generate_under_its_hooks_writes_the_reply_that_it_shows(model, study):
    explorer = kl.explore(model, study)
    explorer.method = "kappa"
    explorer.layer, explorer.alpha, explorer.heads = 1, 30, [(1, 2)]
    tokens = explorer.tokens
    with model.hooks(fwd_hooks=explorer.hooks()):
        written = model.generate(tokens, max_new_tokens=12, do_sample=False, verbose=False)
    reply = model.tokenizer.decode(written[0, tokens.shape[1] :]).partition("<|end|>")[0]
    before, after = explorer.to_frames()["reply"]["reply"].iloc[[0, -1]]
    assert reply == after != before


def test_a_move_sums_the_weights_once(model, study, monkeypatch):
    explorer, sums, stamp = kl.explore(model, study), [], live_engine.weights_stamp
    monkeypatch.setattr(live_engine, "weights_stamp", lambda *a: sums.append(a) or stamp(*a))
    explorer.alpha += 1
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", halve)]):
        explorer.alpha += 1
    assert len(sums) == 2


def test_the_reply_is_greedy_with_the_edit_at_the_answers_token(model, study):
    for edit in (study.edits["kappa-3"], replace(study.edits["caa"], multiplier=30.0)):
        prompt = study.activations.prompts[0]
        frame = kl.trace_reply(model, study.probes, prompt.question, edit=edit, max_new_tokens=4)
        hooks_at = lambda at, edit=edit: edit.hooks(at=at, n_options=3)  # noqa: E731
        assert frame["reply"].iloc[0] == greedy(model, prompt, lambda _: [], 4)
        assert frame["reply"].iloc[-1] == greedy(model, prompt, hooks_at, 4)
        expected = likeliest(model, prompt, edit.hooks(n_options=3))
        assert_close(probabilities(frame, "after"), expected, **CLOSE)


def test_the_tokens_are_read_by_the_probes_at_every_position(model, study):
    prompt, probes = study.activations.prompts[1], study.probes
    frame = kl.trace_tokens(model, probes, prompt.question, rotation=1).query("layer == 2")
    name = "blocks.2.hook_resid_post"
    residuals = model.run_with_cache(torch.tensor([prompt.tokens]), names_filter=name)[1][name][0]
    knowledge, option = (frame.query("reader == @name") for name in ("knowledge", "option"))
    assert "".join(knowledge["token"]) == prompt.text
    sureness, slots = probes.knowledge[2].logits(residuals)[:, :3].softmax(-1).max(-1)
    assert knowledge["option"].tolist() == ["ABC"[slot] for slot in slots]
    assert knowledge["strength"].tolist() == pytest.approx(1.5 * sureness - 0.5, abs=1e-3)
    scores = probes.read_options(study.activations.select([1]), 2)[0, :3]
    at_options = option.query("is_read")["strength"].tolist()
    assert at_options == pytest.approx((scores / 2).tanh().tolist(), abs=1e-3)


def test_characters_of_several_tokens_stay_whole(model, study):
    question = kl.Question("Which is 果物 🍐?", ["naïve", "梨"])
    frame = kl.trace_tokens(model, study.probes, question)
    text = "".join(frame.query("layer == 0 and reader == 'knowledge'")["token"])
    assert "Which is 果物 🍐?\nChoices:\n(A) naïve\n(B) 梨" in text


def test_a_slider_replays_one_token(model, study, ran):
    explorer = kl.explore(model, study)
    explorer.method = "kappa-portable"
    explorer.layer = 0  # the Jacobian is measured once
    ran.clear()
    explorer.alpha = 2
    explorer.layer = 1
    explorer.heads = [(1, 1)]
    assert ran == [(1, 1)] * 3


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_the_edit_that_is_handed_back_is_the_one_that_a_study_would_fit(model, study, tmp_path):
    explorer = kl.explore(model, study)
    explorer.method = "kappa-portable"
    assert tiny.content(explorer.edit) == tiny.content(study.edits["kappa-portable"])
    explorer.layer, explorer.alpha = 1, 0.7
    explorer.edit.save(tmp_path / "edit")
    edit = kl.load_edit(tmp_path / "edit")
    assert (edit.layer, edit.alpha) == (1, 0.7)
    assert edit.alphabets == kl.fit_portable(model, layers=[1], progress=False).alphabets
    explorer.method = "kappa"
    assert explorer.edit.settings == study.kappa.settings


def test_hooks_that_are_added_later_are_followed_and_left_alone(model, study):
    explorer = kl.explore(model, study)
    plain, hooks = explorer._prompt["stage"]["next"], [("blocks.0.hook_resid_post", halve)]
    expected = likeliest(model, explorer.prompt, hooks)
    with model.hooks(fwd_hooks=hooks):
        explorer.alpha = 1.25
        assert explorer._prompt["is_hooked"]
        assert_close(probabilities(explorer.to_frames()["reply"], "before"), expected, **CLOSE)
    explorer.alpha = 2.5
    assert explorer._prompt["stage"]["next"] == plain


def test_the_filters_agree_with_the_studys_predictions(model, study):
    entries = kl.explore(model, study)._about["prompts"]
    right = study.predictions[["base", "kappa"]].eq(study.predictions["answer"], axis=0)
    outcomes = pd.Series([entry["outcomes"]["kappa"] for entry in entries])
    assert (outcomes == "fixed").equals(~right["base"] & right["kappa"])
    assert (outcomes == "broken").equals(right["base"] & ~right["kappa"])
    assert (outcomes == "still wrong").equals(~right.any(axis=1))


def test_only_the_portable_edit_takes_more_options_than_were_fitted(model, study):
    explorer = kl.explore(model, study)
    explorer.method, explorer.alpha = "kappa", 1
    explorer.ask(kl.Question("Which?", list("uvwxyz")))
    assert "handles 2 to 4 options" in explorer._problem
    explorer.method, explorer.alpha = "kappa-portable", 1
    assert not explorer._problem
    assert set(explorer.to_frames()["trace"]["reader"]) == {"lens", "option"}
    json.dumps(explorer.get_state(), allow_nan=False)


@pytest.mark.parametrize(
    "settings", [{"portable": False, "folds": 3}, {"label_free": True}], ids=["folds", "unkeyed"]
)
def test_other_kinds_of_study_open(model, settings):
    questions = tiny.questions(24)
    if "label_free" in settings:
        questions = [replace(question, answer=None) for question in questions]
    quick = {"controls": False, "progress": False, "baselines": [], "alphas": [1], "betas": [0]}
    explorer = kl.explore(model, kl.run_study(model, questions, **quick, **settings))
    explorer.alpha = 5
    assert explorer.edit.layers == explorer._edited["layers"] != []


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layer", 4, "use 0 to 3"),
        ("alpha", float("nan"), "finite"),
        ("method", "caa", "'kappa-portable', 'kappa'"),
        ("heads", (1, 2), r"pairs, from \(0, 0\) to \(3, 3\)"),
        ("heads", [(1, 4)], "pairs"),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(model, study, name, value, message):
    explorer = kl.explore(model, study)
    before = explorer.get_state()
    with pytest.raises(kl.KappaLensError, match=message):
        setattr(explorer, name, value)
    assert explorer.get_state() == before
