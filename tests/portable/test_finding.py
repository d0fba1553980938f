"""Where a portable edit fires, and which options it reads there."""

import warnings
from dataclasses import replace

import pytest
import tiny
import torch

import kappa_lens as kl

ASKED = "Which is a fruit?\n"
LISTED = ASKED + "(A) dog\n(B) ripe mango\n"
OPTIONS = ["dog", "ripe mango"]


def chat(*turns, reply=""):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns)]
    template = tiny.tokenizer().apply_chat_template
    return template(messages, tokenize=False, add_generation_prompt=True) + reply


def firings(model, edit, text):
    tokens, log = model.tokenizer.encode(text, add_special_tokens=False), []
    with torch.no_grad(), edit.applied(model, log=log):
        model(torch.tensor([tokens]))
    return tokens, log


def fires_at_the_end(model, edit, text, labels="AB", options=OPTIONS):
    tokens, log = firings(model, edit, text)
    (firing,) = log
    assert firing["position"] == len(tokens) - 1
    assert (firing["labels"], firing["options"]) == (list(labels), options)
    assert firing["edit_norm"] > 0
    for option, position in zip(options, firing["option_positions"], strict=True):
        assert model.tokenizer.decode(tokens[: position + 1]).endswith(option)


@pytest.mark.parametrize("labels", ["AB", "ab", "12"])
@pytest.mark.parametrize(
    "style",
    [
        *("({}) dog\n({}) ripe mango", "{}. dog\n{}. ripe mango", "{}) dog\n{}) ripe mango"),
        *("[{}] dog\n[{}] ripe mango", "{}: dog\r\n{}: ripe mango", "{}. dog.\n\n{}. ripe mango."),
        *("- ({}) dog\n- ({}) ripe mango", "**{}.** dog\n**{}.** ripe mango"),
        *("({}) dog ({}) ripe mango", "Options: {}) dog, or {}) ripe mango"),
        "  Option {}: dog\n  Option {}: ripe mango",
    ],
)
def test_options_are_found_however_they_are_written(model, portable, style, labels):
    question = ASKED + style.format(*labels)
    fires_at_the_end(model, portable, f"{question}\nAnswer:", labels)
    fires_at_the_end(model, portable, chat(question, reply="Answer: ("), labels)


@pytest.mark.parametrize(
    "cue",
    [
        *("Answer: (", "Answer: ", "The answer is", "The correct option is (", "**Answer:** **"),
        *("My choice: [", "I would choose", "It is (", "Antwort:", "So \\boxed{"),
        *("The best answer is option", "Dogs bark. Mangoes grow on trees.\nFinal answer:"),
    ],
)
def test_an_answer_is_announced_in_many_ways(model, portable, cue):
    fires_at_the_end(model, portable, LISTED + cue)
    fires_at_the_end(model, portable, chat(LISTED, reply=cue))


DUE = {
    "the start of a reply": chat(LISTED),
    "after thinking": chat(LISTED, reply="<think>\n1. Look\n2. Pick\n</think>\n\n"),
    "after examples": "Which barks?\n(A) cat\n(B) dog\nAnswer: (B)\n\n" + LISTED + "Answer: (",
    "after earlier turns": chat("Which barks?\nA. cat\nB. dog", "B", LISTED, reply="Answer: ("),
    "after statements": "1. It is sweet.\n2. It is soft.\n" + LISTED + "Answer: (",
    "after mentioned labels": chat(LISTED + "Reply (A) or (B) only.", reply="Answer: ("),
    "after a format's sample": chat(LISTED + "End with 'Answer: A'.", reply="Answer: ("),
    "after numbered steps": chat(LISTED, reply="1. Dogs bark.\n2. Fruit is sweet.\nAnswer: ("),
    "after asking for the answer": LISTED + "What is your answer?\nAnswer:",
}


@pytest.mark.parametrize("case", DUE)
def test_only_the_last_question_is_read(model, portable, case):
    fires_at_the_end(model, portable, DUE[case])


def test_an_option_may_mention_others(model, portable):
    text = LISTED + "(C) both (A) and (B) are\nAnswer: ("
    fires_at_the_end(model, portable, text, "ABC", [*OPTIONS, "both (A) and (B) are"])


INERT = {
    "prose": "The answer is blowing about. Plan A. was dropped; the answer is (",
    "code": "a = f(1)\nb = g(2)\nanswer = (",
    "a list": "Pack:\n(A) a coat\n(B) a map\nThen leave (",
    "one more option": LISTED + "(",
    "labels out of order": ASKED + "(A) dog\n(C) mango\nAnswer: (",
    "a request with a list": chat("Write a poem about these:\nA. rain\nB. snow"),
    "an open question": chat("Why is the sky blue?", reply="Answer:"),
    "an open question later": chat(LISTED, "(B)", "Why is the sky blue?", reply="Answer:"),
    "a question about a list": "Pack:\nA. a coat\nB. a map\nHow cold is it?\nAnswer:",
    "mid-reply": chat(LISTED, reply="Let me think. Dogs are"),
}


@pytest.mark.parametrize("case", INERT)
def test_elsewhere_nothing_changes(model, portable, case):
    tokens, log = firings(model, portable, INERT[case])
    with torch.no_grad():
        with portable.applied(model):
            edited = model(torch.tensor([tokens]))
        assert edited.equal(model(torch.tensor([tokens])))
    assert not log


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.parametrize("prefix", ["Verdict =>", "答案："])
def test_the_symbols_and_prefix_that_it_was_fitted_with_are_known(model, prefix):
    shown = kl.PromptFormat(symbols="QKEU", answer_prefix=prefix)
    edit = kl.fit_portable(model, tiny.questions(12), prompt_format=shown, progress=False)
    text = f"{ASKED}(Q) dog\n(K) ripe mango\n{prefix}"
    fires_at_the_end(model, replace(edit, alpha=1.0), text, "QK")


def test_an_answered_question_is_closed(model, portable):
    tokens, log = firings(model, portable, LISTED + "Answer: (B) mango.\nName a tree.\nAnswer:")
    (firing,) = log
    assert model.tokenizer.decode(tokens[: firing["position"] + 1]) == LISTED + "Answer: ("


@pytest.mark.parametrize(
    ("options", "reply", "share"),
    [
        ("(A) dog\n(B) mango", "", 0.1),
        ("(A) dog\n(B) mango", "The answer is", 0.1),
        ("[A] dog\n[B] mango", "Answer:", 0.1),
        ("(A) dog\n(B) mango", "The answer is (", 1),
        ("A. dog\nB. mango", "The answer is", 1),
    ],
)
def test_it_pushes_gently_where_a_bracket_is_still_to_come(model, portable, options, reply, share):
    strong = replace(portable, alpha=1e6)
    _, (firing,) = firings(model, strong, chat(ASKED + options, reply=reply))
    assert firing["edit_norm"] == pytest.approx(share * portable.limit, rel=1e-3)


def test_it_pushes_fully_after_the_prefix_that_it_was_fitted_with(model):
    shown = kl.PromptFormat(answer_prefix="Answer:")
    with warnings.catch_warnings(action="ignore", category=kl.KappaLensWarning):
        edit = kl.fit_portable(model, tiny.questions(8), prompt_format=shown, progress=False)
    _, (firing,) = firings(model, replace(edit, alpha=1e6), chat(LISTED, reply="Answer:"))
    assert firing["edit_norm"] == pytest.approx(edit.limit, rel=1e-3)
