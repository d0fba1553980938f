"""Questions stored as chat messages."""

import json

import pandas as pd
import pytest

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")

EXPECTED = [("Who barks?", ("cat", "dog"), 1), ("Who swims?", ("eel", "owl"), 0)]
ASKED = [("Who barks?\nA. cat\nB. dog\nAnswer:", "B"), ("Who swims?\nA. eel\nB. owl", "A")]


def chat(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


LAYOUTS = {
    "ideal": lambda t, a: {"input": chat(system="Be brief.", user=t), "ideal": a},
    "ideal list": lambda t, a: {"input": chat(user=t), "ideal": [a]},
    "system only": lambda t, a: {"input": chat(system=t), "ideal": a},
    "reply": lambda t, a: {"messages": chat(user=t, assistant=a)},
    "bare": lambda t, a: chat(user=t, assistant=a),
    "parts": lambda t, a: {"prompt": chat(user=[{"type": "text", "text": t}]), "answer": a},
    "from and value": lambda t, a: {
        "conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": a}]
    },
    "ideal spellings": lambda t, a: {
        "input": chat(user=t),
        "ideal": [a, {"B": "dog", "A": "eel"}[a]],
    },
    "a reminder last": lambda t, a: {"input": chat(user=t, system="One letter."), "ideal": a},
    "a reply in words": lambda t, a: {"chat": chat(user=t, assistant=f"The answer is ({a}).")},
    "an example first": lambda t, a: {
        "input": chat(user="Why?\nA. x\nB. y", assistant="A") + chat(user=t),
        "ideal": a,
    },
}


def triples(source):
    return [(q.text, q.options, q.answer) for q in kl.load_questions(source)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_last_request_is_the_question(write, layout):
    lines = [json.dumps(LAYOUTS[layout](*pair)) for pair in ASKED]
    assert triples(write("\n".join(lines), "chats.jsonl")) == EXPECTED


def test_chats_may_be_cells_or_files_of_their_own(write, tmp_path):
    records = [LAYOUTS["ideal"](*pair) for pair in ASKED]
    assert triples(write(pd.DataFrame(records).to_csv(index=False))) == EXPECTED
    for n, record in enumerate(records):
        write(record, f"set/{n}.txt")
    assert triples(tmp_path / "set") == EXPECTED


def test_messages_that_differ_are_kept_and_shared_ones_are_named():
    records = [
        {"input": chat(developer="Be brief.", system=story, user="Is it loud?"), "ideal": answer}
        for story, answer in [("A dog barks.", "Yes"), ("An eel swims.", "No")]
    ]
    questions = kl.load_questions(records)
    assert [q.text for q in questions] == [
        "A dog barks.\n\nIs it loud?",
        "An eel swims.\n\nIs it loud?",
    ]
    assert "Be brief." in questions.warnings[0]


def test_an_image_is_a_bad_row():
    records = [LAYOUTS["ideal"](*pair) for pair in [*ASKED, ([{"image_url": "x.png"}], "A")]]
    with pytest.raises(kl.KappaLensError, match=r"row 3: .*such as an image"):
        kl.load_questions(records)


def test_a_shared_instruction_stays_where_nothing_else_asks():
    records = [
        {"input": chat(system="Say whether it is an animal.", user=word), "ideal": answer}
        for word, answer in [("cat", "yes"), ("rock", "no")]
    ]
    assert triples(records)[1] == ("Say whether it is an animal.\n\nrock", ("yes", "no"), 1)


def test_accepted_replies_that_disagree_are_a_bad_row():
    with pytest.raises(kl.KappaLensError, match="several right answers"):
        kl.load_questions([{"input": chat(user=ASKED[0][0]), "ideal": ["B", "cat"]}])
