"""Where a portable edit acts and which options it reads, and where it stands back."""

from dataclasses import replace

import pytest
import tiny
import torch

import kappa_lens as kl
from kappa_lens.edits.option_lists import wording

ASKED = "Which is a fruit?\n"
LISTED = ASKED + "(A) dog\n(B) ripe mango\n"
OPTIONS = ["dog", "ripe mango"]


@pytest.fixture(scope="module")
def edit(portable):
    return replace(portable, avoids=["negated", "cannot tell"])


def chat(*turns, reply="", system=None):
    roles = ("user", "assistant")
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns)]
    template = tiny.tokenizer().apply_chat_template
    return template(messages, tokenize=False, add_generation_prompt=True) + reply


@torch.no_grad()
def run(model, edit, text):
    """The tokens, the record at the last of them, and whether its logits changed."""
    tokens, log = model.tokenizer.encode(text, add_special_tokens=False), []
    with edit.applied(model, log=log):
        edited = tiny.last_logits(model, tokens)
    record = next((record for record in log if record["position"] == len(tokens) - 1), None)
    return tokens, record, not edited.equal(tiny.last_logits(model, tokens))


def acts(model, edit, text, labels="AB", options=OPTIONS):
    tokens, record, _ = run(model, edit, text)
    assert record, edit.explain(model, text)
    assert (record["labels"], record["options"]) == (list(labels), options)
    for option, position in zip(options, record["option_positions"], strict=True):
        assert model.tokenizer.decode(tokens[: position + 1]).endswith(option)


@pytest.mark.parametrize("labels", ["AB", "ab", "12"])
@pytest.mark.parametrize(
    "style",
    [
        *("({}) dog\n({}) ripe mango", "{}. dog\n{}. ripe mango", "{}) dog\n{}) ripe mango"),
        *("[{}] dog\n[{}] ripe mango", "{}: dog\r\n{}: ripe mango", "{}. dog.\n\n{}. ripe mango."),
        *("- ({}) dog\n- ({}) ripe mango", "**{}.** dog\n**{}.** ripe mango"),
        *("({}) dog ({}) ripe mango", "Options: {}) dog, or {}) ripe mango"),
        *("  Option {}: dog\n  Option {}: ripe mango", "({})dog\n({})ripe mango"),
        *("{}、dog\n{}、ripe mango", "{}。dog\n{}。ripe mango", "（{}）dog\n（{}）ripe mango"),
        "{}.dog\n{}.ripe mango",
    ],
)
def test_options_are_found_however_they_are_written(model, edit, style, labels):
    question = ASKED + style.format(*labels)
    acts(model, edit, f"{question}\nAnswer:", labels)
    acts(model, edit, chat(question, reply="Answer: ("), labels)


@pytest.mark.parametrize(
    "lead_in",
    [
        *("Answer: (", "Answer: ", "The answer is", "The correct option is (", "**Answer:** **"),
        *(
            "My choice: [",
            "I would choose",
            "It is (",
            "Antwort:",
            "Cevap:",
            "答案：",
            "A:",
            "A: (",
        ),
        *('{"answer": "', '```json\n{\n  "choice": "', "$\\boxed{\\text{", "Sure! The answer is"),
    ],
)
def test_the_answer_may_follow_any_lead_in(model, edit, lead_in):
    acts(model, edit, LISTED + lead_in)
    acts(model, edit, chat(LISTED, reply=lead_in))


EXAMPLE = "Which barks?\n(A) cat\n(B) hound\n"
DUE = {
    "the start of a reply": chat(LISTED),
    "after empty thoughts": chat(LISTED, reply="<think>\n\n</think>\n\n"),
    "after examples": f"{EXAMPLE}Answer: (B)\n\n{LISTED}Answer: (",
    "after numbered examples": f"1. {EXAMPLE}Answer: B\n\n2. {LISTED}Answer:",
    "after examples in the turn": chat(f"{EXAMPLE}Answer: B\n\n{LISTED}Answer:"),
    "after earlier turns": chat("Which barks?\nA. cat\nB. dog", "B", LISTED, reply="Answer: ("),
    "after a system turn": chat(LISTED, system="Rules:\nA. Be brief\nB. Never guess"),
    "after statements": "1. It is sweet.\n2. It is soft.\n" + LISTED + "Answer: (",
    "before mentioned labels": chat(LISTED + "Reply (A) or (B) only.", reply="Answer: ("),
    "before a format's sample": chat(LISTED + "End with 'Answer: A'.", reply="Answer: ("),
    "before an instruction": LISTED + "Do not explain. Give only the letter.\nAnswer:",
    "before a closing question": LISTED + "What is your answer?\nAnswer:",
    "before a German one": chat(LISTED + "Welche Antwort stimmt?"),
    "an unfinished sentence": chat("A fruit is a\nA. dog\nB. ripe mango\nAnswer:"),
    "the same in Turkish": "Meyve olan\nA. dog\nB. ripe mango\nCevap:",
    "all on one line": "Which is a fruit? (A) dog (B) ripe mango Antwort:",
    "an order not to explain": chat("Choose one and do not explain. " + LISTED),
    "a passage with a negation": chat("Ann did not eat. " + LISTED),
}


@pytest.mark.parametrize("case", DUE)
def test_only_the_last_question_is_read(model, edit, case):
    acts(model, edit, DUE[case])


@pytest.mark.parametrize(
    ("request_", "options"),
    [
        (LISTED + "(C) both (A) and (B) are\n", [*OPTIONS, "both (A) and (B) are"]),
        (
            ASKED + "A. a dog\nThat barks\nB. a mango\nThat is ripe\n",
            ["a dog\nThat barks", "a mango\nThat is ripe"],
        ),
        (ASKED + "A. dog\nB. ripe\n   mango\n", ["dog", "ripe\n   mango"]),
        ("哪个是水果？\nA、狗\nB、芒果。\n", ["狗", "芒果"]),
        ("哪个是水果？A．狗 B．芒果\n", ["狗", "芒果"]),
        ("Что из этого фрукт?\nA. собака\nB. манго\n", ["собака", "манго"]),
    ],
)
def test_options_in_several_lines_and_languages(model, edit, request_, options):
    for text in (request_ + "Answer:", chat(request_.strip(), reply="Answer:")):
        acts(model, edit, text, "ABC"[: len(options)], options)


STANDS_BACK = {
    wording.NO_LIST: [
        "The answer is blowing about. Plan A. was dropped; the answer is (",
        "a = f(1)\nb = g(2)\nanswer = (",
        ASKED + "(A) dog\n(C) mango\nAnswer: (",
        chat("Why is the sky blue?", reply="Answer:"),
        chat(LISTED, "(B)", "Are you sure?", reply="Answer:"),
    ],
    wording.NO_REPLY: [LISTED + "("],
    wording.NOT_A_QUESTION: [
        "Pack:\n(A) a coat\n(B) a map\nThen leave (",
        chat("Write a poem about these:\nA. rain\nB. snow"),
        "Sort these:\nA. pear\nB. apple\nSorted:",
        chat("Add these numbers: 1. 1, 2. 1"),
        chat("Answer both.\nA. Why is snow white?\nB. Why is rain wet?"),
    ],
    wording.AMBIGUOUS_DIGITS: [
        chat("What do these make?\n1. 2\n2. 1", reply="Answer:"),
        chat("How many of these are fruits?\n1. dog\n2. mango"),
    ],
    wording.ASKS_ELSE: [
        "Pack:\nA. a coat\nB. a map\nHow cold is it?\nAnswer:",
        chat(LISTED + "Answer: B\n\nWhat letter does apple begin with?"),
        chat(LISTED + "And which of them is the longer word?"),
        chat("(A) dog\n(B) mango\nWhich answer is a fruit?"),
    ],
    wording.SEVERAL_LISTS: [chat(EXAMPLE + LISTED), f"1. {EXAMPLE}\n2. {LISTED}Answers:"],
    wording.NAMED: [
        chat(LISTED, reply="(B), so the answer is ("),
        chat(LISTED, reply="A mango. Answer: ("),
        LISTED + "Answer: (B) mango.\nName a tree.\nAnswer:",
        LISTED + "Mangoes grow on trees.\nFinal answer:",
    ],
    wording.REASONED: [
        chat(LISTED, reply="One of them barks. Answer: ("),
        chat(LISTED, reply="It is definitely not"),
        chat(LISTED, reply="Let's look at each option:\n\n"),
        chat(LISTED, reply="<think>\nHmm\n</think>\n\nAnswer: ("),
        chat(LISTED, reply="Since only one grows on trees the answer is"),
        LISTED + "Answer: Only one of them grows on a tree.\nThe answer is (",
        LISTED + "Let's think step by step. It grows.\nAnswer: (",
    ],
    "on cannot tell questions": [chat(f"{LISTED}(C) {text}") for text in ("Unknown", "Can't tell")],
    "on negated questions": [
        chat(f"{question}\n(A) dog\n(B) mango", reply="Answer: (")
        for question in (
            *("Which is NOT a fruit?", "Which isn't a fruit? Pick one.", "All are fruits except"),
            *("Which is least likely a fruit?\nChoices:", "Pick the wrong one. Which is a fruit?"),
            *("Select the option that is not a fruit. Give a letter.", "No fruit is which?"),
            *("Which is NOT a fruit.\nChoose one.", "Which is NOT a fruit?\nWhich answer is best?"),
            *("Was ist keine Frucht?", "哪个不是水果？"),
        )
    ],
}


@pytest.mark.parametrize(
    ("reason", "text"), [(reason, text) for reason, texts in STANDS_BACK.items() for text in texts]
)
def test_it_stands_back_and_says_why(model, edit, reason, text):
    _, record, changed = run(model, edit, text)
    assert not record
    assert not changed
    explanation = edit.explain(model, text)
    assert not explanation.acts
    assert reason in repr(explanation)


def test_it_acts_on_a_kind_that_validation_allowed(model, edit):
    acts(model, replace(edit, avoids=[]), chat("Which is NOT a fruit?\nA. dog\nB. ripe mango"))


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.parametrize("prefix", ["Verdict =>", "Having thought it all through. 答案："])
def test_the_symbols_and_prefix_that_it_was_fitted_with_are_known(model, prefix):
    shown = kl.PromptFormat(symbols="QKEU", answer_prefix=prefix)
    edit = kl.fit_portable(model, tiny.questions(12), prompt_format=shown, progress=False)
    acts(model, replace(edit, alpha=1.0), f"{ASKED}(Q) dog\n(K) ripe mango\n{prefix}", "QK")


@torch.no_grad()
def test_a_positions_logits_depend_on_earlier_tokens_only(model, edit):
    for text in (
        chat(LISTED, reply="The answer is (B) mango"),
        f"{EXAMPLE}Answer: B\n\n{LISTED}A:",
    ):
        tokens = model.tokenizer.encode(text, add_special_tokens=False)
        ids = torch.tensor([tokens])
        with edit.applied(model):
            whole = model(ids, attention_mask=torch.ones_like(ids))[0]
            cut = [tiny.last_logits(model, tokens[: n + 1]) for n in range(len(tokens))]
        torch.testing.assert_close(whole, torch.stack(cut), atol=2e-4, rtol=1e-4)
        assert not whole.allclose(model(ids, attention_mask=torch.ones_like(ids))[0], atol=1e-2)


def test_explain_gives_what_the_hooks_read_and_do(model, edit):
    question = kl.Question("Which is a fruit?", OPTIONS)
    (prompt, _) = kl.collect(model, [question], progress=False).prompts
    given = question, prompt.text, prompt.tokens, torch.tensor([prompt.tokens])
    first, *others = (edit.explain(model, each) for each in given)
    assert all(other == first for other in others)
    assert (first.labels, list(first.options)) == (("A", "B"), OPTIONS)
    assert first.scores == run(model, edit, prompt.text)[1]["scores"]
    gained = first.after[0] - first.before[0]
    assert gained * first.scores[0] > 0
    assert "ripe mango" in repr(first)
    assert "empty" in replace(edit, alpha=0.0).explain(model, question).reason
    for bad in ("", [], ["a", "b"], torch.ones(2, 5, dtype=torch.long)):
        with pytest.raises(kl.KappaLensError, match="prompt"):
            edit.explain(model, bad)
