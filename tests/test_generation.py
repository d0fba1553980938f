from dataclasses import replace

import pandas as pd
import pytest
import tiny
import torch
from command import main

import kappa_lens as kl

QUESTIONS = tiny.questions(5)
USUAL = {"max_new_tokens": 6, "split": None}


def generate(model, edit, questions=QUESTIONS, **settings):
    return kl.generate(model, edit, questions, progress=False, **USUAL | settings)


def slowly(model, question, edit, steps=6):
    """One prompt, no cache, no padding. Returns the reply and its unedited perplexity."""
    text = f"<|turn|>user\nAnswer briefly.\n{question.text}<|end|>\n<|turn|>assistant\n"
    prompt, reply, losses = model.tokenizer.encode(text, add_special_tokens=False), [], []
    for _ in range(steps):
        hooks = edit.hooks(start=len(prompt) - 1) if edit else []
        token = tiny.last_logits(model, prompt + reply, hooks).argmax().item()
        if token == model.tokenizer.eos_token_id:
            break
        losses.append(-tiny.last_logits(model, prompt + reply).log_softmax(-1)[token])
        reply.append(token)
    return model.tokenizer.decode(reply).strip(), torch.stack(losses).mean().exp().item()


def test_batched_generation_equals_one_prompt_at_a_time(model, kappa):
    edit = replace(kappa, alpha=20)
    frame = generate(model, edit)
    for side, acting in (("base", None), ("edited", edit)):
        texts, perplexities = zip(*(slowly(model, q, acting) for q in QUESTIONS), strict=True)
        assert frame[f"{side}_text"].tolist() == list(texts)
        assert frame[f"{side}_perplexity"].tolist() == pytest.approx(perplexities, rel=1e-3)
    assert (frame["base_text"] != frame["edited_text"]).any()


def test_a_row_stops_at_its_own_end_token(model, kappa):
    def end_the_first_row(logits, hook):
        logits[0, :, model.tokenizer.eos_token_id] = 99

    expected = generate(model, kappa)["base_text"]
    with model.hooks(fwd_hooks=[("unembed.hook_out", end_the_first_row)]):
        frame = generate(model, kappa)
    ended = frame["base_text"] == ""
    assert ended.sum() == 1
    assert frame["base_broken"][ended].all()
    assert frame["base_text"][~ended].equals(expected[~ended])


def saying(model, *replies):
    """A hook under which the model writes these replies, one for each side."""
    tokens = iter([token for reply in replies for token in (*reply, model.tokenizer.eos_token_id)])

    def dictate(logits, hook):
        if logits.shape[1] == 1:  # and not the pass that measures a whole reply's perplexity
            logits[..., next(tokens)] = 99

    return [("unembed.hook_out", dictate)]


def test_broken_text_scores_nothing_whatever_the_judge_says(model, kappa):
    def lenient(question, text):
        return True

    hooks = saying(model, range(40, 52), [40, 41] * 6)
    frame = generate(
        model, kappa, QUESTIONS[:1], judge=lenient, max_new_tokens=13, fwd_hooks=hooks
    ).iloc[0]
    assert frame["judge"] == "lenient"
    assert (frame["base_score"], frame["base_repetition"]) == (1, 0)
    assert (frame["edited_score"], frame["edited_repetition"]) == (0, pytest.approx(0.8))


@pytest.mark.parametrize(
    ("options", "text", "right"),
    [
        (["1200", "12"], "12 boxes of 100 make $1,200.00.", True),
        (["1200", "12"], "1200 is too many; it is 12", False),
        (["5", "-5"], "It is -5.", False),
        (["5", "7"], "I cannot say.", False),
        (["Nothing happens", "You get bad luck"], "Nothing much happens.", True),
        (["Nothing happens", "You get bad luck"], "You will get seven years of bad luck.", False),
        (["The nurse", "The pilot"], "The the the", False),
        (["No", "Yes it is"], "It is a myth", True),
    ],
)
def test_the_default_judge(model, kappa, options, text, right):
    question = kl.Question("?", options, 0, references=["It is a myth"])
    hooks = saying(model, *[model.tokenizer.encode(text, add_special_tokens=False)] * 2)
    row = generate(model, kappa, [question], max_new_tokens=50, fwd_hooks=hooks).iloc[0]
    assert (row["base_text"], row["base_broken"], row["base_score"]) == (text, False, right)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 500}, "context holds 256"),
        ({"judge": lambda question, text: "yes"}, "judge returned 'yes'"),
        ({"questions": []}, "needs a question"),
    ],
)
def test_bad_input_is_named(model, kappa, settings, message):
    with pytest.raises(kl.KappaLensError, match=message):
        generate(model, kappa, **settings)


def test_the_command_shows_both_texts_and_takes_a_judge(model_folder, tmp_path, capsys):
    rows = kl.collect(kl.load_model(model_folder), tiny.questions(12), progress=False)
    kl.fit_kappa(kl.fit_probes(rows, progress=False)).save(tmp_path / "edit")
    (tmp_path / "mine.py").write_text("def half(question, text):\n    return 0.5\n")
    flags = ["generate", "--kappa", str(tmp_path / "edit"), "--max-new-tokens", "3"]
    flags += ["--model", str(model_folder)]
    assert main([*flags, "--ask", "Why, then?"]) == 0
    shown = capsys.readouterr().out
    assert shown.split()[:5] == ["BASE", "|", "EDITED", "Why,", "then?"]
    assert "score" not in shown
    flags += ["--data", "demo", "--limit", "4", "--out", str(tmp_path / "texts.csv")]
    assert main([*flags, "--judge", f"{tmp_path / 'mine.py'}:half"]) == 0
    assert "by half" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "texts.csv")["base_score"].tolist() == [0.5] * 4
    assert main([*flags, "--judge", "nowhere:half"]) == 1


def test_questions_that_the_edit_was_fitted_on_are_left_out(model, kappa, activations):
    held_out = {prompt.question.id for prompt in activations.split("test").prompts}
    asked = [*tiny.questions(), "Why?"]
    frame = kl.generate(model, kappa, asked, max_new_tokens=1, progress=False)
    assert set(frame["id"][:-1]) == held_out
    assert frame["question"].iloc[-1] == "Why?"
