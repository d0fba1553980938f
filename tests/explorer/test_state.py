"""What Python reads from the explorer is what the page shows, and the page says why."""

import copy
import pickle
from dataclasses import replace

import pandas as pd
import pytest
import torch
from explorer.test_views import CLOSE, halve
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
FRUIT = kl.Question("Which is a fruit?", ["tram", "pear", "oboe"])


@pytest.fixture
def explorer(model, study):
    explorer = kl.explore(model, study)
    explorer.method = "kappa"
    explorer.layer, explorer.alpha = 2, 3
    return explorer


def request(explorer, **content):
    """Send what the page would."""
    explorer._handle_custom_msg({"id": "last", **content}, [])


def expect_the_view_of_its_hooks(model, explorer, fwd_hooks=()):
    with torch.no_grad():
        logits = model.run_with_hooks(explorer.tokens, fwd_hooks=[*fwd_hooks, *explorer.hooks()])
    shown = torch.tensor([share for _, share in explorer._edited["next"]])
    assert_close(shown, logits[0, -1].softmax(-1).topk(5).values, **CLOSE)


def test_the_manuals_calls_answer_the_shown_prompt(model, study, explorer):
    explorer.ask(FRUIT)
    explorer.rotation = 2
    assert (explorer.question, explorer.rotation) == (FRUIT, 2)
    assert "(A) oboe" in explorer.prompt.text == "".join(explorer._prompt["tokens"])
    expect_the_view_of_its_hooks(model, explorer)
    tokens = kl.trace_tokens(model, study.probes, explorer.question, rotation=explorer.rotation)
    pd.testing.assert_frame_equal(tokens, explorer.to_frames()["tokens"])


def test_a_test_question_keeps_its_place_in_the_list(explorer):
    question = explorer.question
    explorer.ask(FRUIT)
    assert explorer._row is None
    explorer.ask(question)
    explorer.rotation = 1
    entry = explorer._about["prompts"][explorer._row]
    assert (entry["id"], entry["rotation"]) == (question.id, 1)


def test_the_prompt_and_the_tokens_are_copies(explorer):
    explorer.ask(FRUIT)
    explorer.prompt.order.reverse()
    explorer.tokens.zero_()
    assert explorer.prompt.order == [0, 1, 2]
    assert explorer.tokens.tolist() == [list(explorer.prompt.tokens)]


@pytest.mark.parametrize(
    "change",
    [
        "heads.append((0, 1))",
        "heads.append((0, 1)); heads.append((0, 0)); heads.pop()",
        "heads.extend(pair for pair in [(0, 1), (3, 3)])",
        "heads.insert(0, (0, 1))",
        "heads.remove((1, 2))",
        "heads.clear()",
        "heads.sort()",
        "heads.reverse()",
        "heads[0] = (0, 1)",
        "heads[:] = [(0, 1)]",
        "heads[0], heads[1] = heads[1], heads[0]",
        "del heads[0]",
        "heads += [(0, 1)]",
        "heads *= 0",
    ],
)
def test_a_change_of_heads_in_place_acts_as_an_assignment(model, explorer, change):
    expected, seen = [(2, 0), (1, 2)], []
    explorer.heads = expected
    explorer.observe(lambda change: seen.append(list(change.new)), "heads")
    exec(change, {"heads": explorer.heads})
    exec(change, {"heads": expected})
    assert explorer.heads == seen[-1] == expected
    expect_the_view_of_its_hooks(model, explorer)


def test_a_bad_head_is_refused_in_place_too(explorer):
    with pytest.raises(kl.KappaLensError, match="pairs"):
        explorer.heads.extend([(0, 0), (9, 9)])
    assert explorer.heads == []


def test_heads_are_still_followed_after_the_page_resets_them(model, explorer):
    request(explorer, heads=[])
    explorer.heads.append((1, 2))
    expect_the_view_of_its_hooks(model, explorer)


def test_copies_and_replaced_lists_of_heads_change_nothing(explorer):
    explorer.heads = [(1, 2)]
    replaced = explorer.heads
    explorer.heads = [(0, 0)]
    seen = []
    explorer.observe(seen.append, "heads")
    for heads in (replaced, copy.copy(explorer.heads), pickle.loads(pickle.dumps(explorer.heads))):
        heads.append((3, 3))
    assert (explorer.heads, replaced, seen) == ([(0, 0)], [(1, 2), (3, 3)], [])


def test_a_hook_that_is_appended_to_fwd_hooks_counts_from_the_next_move(model, study):
    hooks = []
    explorer = kl.explore(model, study, fwd_hooks=hooks)
    hooks.append(("blocks.0.hook_resid_post", halve))
    explorer.alpha = 1.25
    expect_the_view_of_its_hooks(model, explorer, hooks)


def test_a_refused_question_does_not_hide_a_change_of_the_model(model, explorer):
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", halve)]):
        with pytest.raises(kl.KappaLensError, match="rotation"):
            explorer.rotation = 9
        explorer.alpha = 1.25
        assert explorer._prompt["is_hooked"]


def test_a_reply_that_fails_is_not_asked_for_again_until_the_next_move(explorer, monkeypatch):
    def refuse(*_):
        raise kl.KappaLensError("Out of memory.")

    with monkeypatch.context() as patches:
        patches.setattr(type(explorer._closeup), "reply", refuse)
        request(explorer, replies=True)
    assert explorer._replies == {"before": None, "after": None}
    assert (explorer._problem, explorer._answered, explorer._task) == ("Out of memory.", "last", "")
    assert explorer.to_frames()["reply"]["reply"].notna().all()
    assert not explorer._problem


def test_an_observer_reads_the_frames_of_the_pages_new_setting(explorer):
    old, seen = explorer.to_frames()["reply"], []
    explorer.observe(lambda _: seen.append(explorer.to_frames()["reply"]), "alpha")
    request(explorer, alpha=30, layer=0)
    pd.testing.assert_frame_equal(seen[0], explorer.to_frames()["reply"])
    assert seen[0]["reply"].iloc[-1] != old["reply"].iloc[-1]


@pytest.mark.parametrize(
    ("study_alpha", "says"), [(3.0, "there is no edit"), (0.0, "helped on validation")]
)
def test_it_says_who_switched_the_edit_off(model, study, portable, study_alpha, says):
    edits = {**study.edits, "kappa-portable": replace(portable, alpha=study_alpha)}
    explorer = kl.explore(model, replace(study, edits=edits))
    explorer.method, explorer.alpha = "kappa-portable", 0
    assert says in explorer._edited["remark"]


@pytest.mark.parametrize("layer", [1, 3])
def test_it_gives_the_edits_own_reason_for_standing_back(model, explorer, layer):
    explorer.method = "kappa-portable"
    explorer.layer, explorer.alpha = layer, 3
    explorer.ask(replace(FRUIT, text="Which is NOT a fruit?"))
    reason = explorer.edit.explain(model, explorer.tokens).reason
    assert explorer._edited["remark"] == f"The edit stands back. {reason}"
    assert explorer._edited["layers"] == []
    explorer.ask(FRUIT)
    assert "stands back" not in explorer._edited["remark"]
    assert explorer._edited["layers"] == [layer]


def test_it_says_when_a_larger_alpha_adds_nothing(explorer):
    explorer.method = "kappa-portable"
    explorer.layer, explorer.alpha = 1, 1e-3
    assert explorer._edited["remark"] == ""
    explorer.alpha = 1e4
    assert "at its limit" in explorer._edited["remark"]
    expected = [share for _, share in explorer._edited["next"]]
    explorer.alpha *= 2
    assert [share for _, share in explorer._edited["next"]] == pytest.approx(expected, abs=1e-5)


def test_it_says_when_the_labels_cannot_be_sharpened(model, study):
    """The labels are in order and just behind the top token, which a sharper one would pass."""
    plain = kl.explore(model, study)
    plain.method, plain.alpha = "kappa-portable", 30
    plain.ask(FRUIT)
    assert "moves no curve" in plain._edited["remark"]
    scores = torch.tensor(plain.edit.explain(model, plain.tokens).scores)
    labels = list(plain.prompt.option_ids)

    def close_behind(logits, hook):
        logits = torch.full_like(logits, -20.0)
        logits[..., 5] = 0.1
        logits[..., labels] = 0.01 * scores.argsort().argsort().float()
        return logits

    explorer = kl.explore(model, study, fwd_hooks=[("unembed.hook_out", close_behind)])
    explorer.method, explorer.alpha = "kappa-portable", 30
    explorer.ask(FRUIT)
    assert explorer._edited["next"] == explorer._prompt["stage"]["next"]
    assert "changes nothing here" in explorer._edited["remark"]
