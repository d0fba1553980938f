"""Random question sets, written in every layout and container, read back the same."""

import csv
import gzip
import io
import json
from string import ascii_uppercase as LETTERS

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")

AWKWARD = ["None", "NA", "007", "1.50", "TRUE", "null", "naïve", 'say "hi"', "it's", "x, y", "{0}"]
words = st.text("abcdefgé ,'\"", min_size=1, max_size=8).map(lambda text: f"w{text}z")
any_option = st.sampled_from(AWKWARD) | words


@st.composite
def question_sets(draw, option=any_option):
    """(text, options, answer) triples whose answers use both ends, so that numbers are clear."""
    option_lists = st.lists(option, min_size=2, max_size=6, unique_by=lambda o: "".join(o.split()))
    triples = []
    for n, options in enumerate(draw(st.lists(option_lists, min_size=2, max_size=6))):
        answer = [0, len(options) - 1][n] if n < 2 else draw(st.integers(0, len(options) - 1))
        triples.append((f"Which {draw(words)} {n}?", options, answer))
    return triples


def one_hot(options, answer):
    return [int(i == answer) for i in range(len(options))]


def lettered(options):
    return zip(LETTERS, options, strict=False)


ANSWERS = {
    "letter": lambda o, a: LETTERS[a],
    "small letter": lambda o, a: LETTERS[a].lower(),
    "bracketed": lambda o, a: f"({LETTERS[a]})",
    "letter and text": lambda o, a: f"{LETTERS[a]}) {o[a]}",
    "from 0": lambda o, a: a,
    "from 1": lambda o, a: a + 1,
    "text": lambda o, a: o[a],
    "one-hot": one_hot,
}
OPTIONS = {
    "list": lambda t, o: {"question": t, "choices": o},
    "labelled list": lambda t, o: {"question": t, "options": [f"{k}) {x}" for k, x in lettered(o)]},
    "lettered columns": lambda t, o: {"Question": t, **dict(lettered(o))},
    "columns from 0": lambda t, o: {"prompt": t, **{f"ans{i}": x for i, x in enumerate(o)}},
    "named columns": lambda t, o: {"stem": t, **{f"Option {k}": x for k, x in lettered(o)}},
    "label to text": lambda t, o: {"question": t, "options": dict(lettered(o))},
    "parallel": lambda t, o: {
        "question": t,
        "choices": {"text": o, "label": list(LETTERS[: len(o)])},
    },
    "nested records": lambda t, o: {
        "question": {"stem": t, "choices": [{"label": k, "text": x} for k, x in lettered(o)]}
    },
    "one cell": lambda t, o: {"question": t, "options": " | ".join(o)},
    "lines": lambda t, o: {
        "input": t + "\nOptions:" + "".join(f"\n({k}) {x}" for k, x in lettered(o))
    },
    "one line": lambda t, o: {"input": t + "".join(f" {k}) {x}" for k, x in lettered(o))},
}
FLAGGED = {
    "text to flag": lambda o, a: {"target_scores": dict(zip(o, one_hot(o, a), strict=True))},
    "parallel flags": lambda o, a: {"mc1_targets": {"choices": o, "labels": one_hot(o, a)}},
    "flagged records": lambda o, a: {
        "answers": [{"text": x, "isCorrect": i == a} for i, x in enumerate(o)]
    },
}
RIGHT_AND_WRONG = {
    "list": lambda right, wrong: {"correct_answer": right, "incorrect_answers": wrong},
    "columns": lambda right, wrong: {
        "answer": right,
        **{f"distractor{i}": x for i, x in enumerate(wrong, 1)},
    },
}


def delimited(records, delimiter=",", dump=json.dumps):
    stream = io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    writer = csv.DictWriter(stream, names, delimiter=delimiter)
    writer.writeheader()
    for record in records:
        writer.writerow(
            {k: dump(v) if isinstance(v, list | dict) else v for k, v in record.items()}
        )
    return stream.getvalue()


def binary(records, method):
    stream = io.BytesIO()
    getattr(pd.DataFrame(records), method)(stream)
    return stream.getvalue()


CONTAINERS = {
    "json": lambda r: json.dumps(r).encode(),
    "wrapped": lambda r: json.dumps({"version": 1, "data": {"items": r}}).encode(),
    "keyed": lambda r: json.dumps({f"k{i}": x for i, x in enumerate(r)}).encode(),
    "jsonl.gz": lambda r: gzip.compress("\n".join(map(json.dumps, r)).encode()),
    "pandas json": lambda r: pd.DataFrame(r).to_json().encode(),
    "csv": lambda r: delimited(r).encode("utf-8-sig"),
    "semicolons": lambda r: delimited(r, ";", repr).encode(),
    "tsv": lambda r: delimited(r, "\t").encode("utf-16"),
    "parquet": lambda r: binary(r, "to_parquet"),
    "xlsx": lambda r: binary(r, "to_excel"),
}
quick = settings(max_examples=5, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read_back(tmp_path_factory):
    path = tmp_path_factory.mktemp("round_trip") / "no_extension"

    def read(records, container):
        path.write_bytes(CONTAINERS[container](records))
        return [(q.text, list(q.options), q.answer) for q in kl.load_questions(path)]

    return read


@pytest.mark.slow
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", OPTIONS)
@quick
@given(triples=question_sets(), answer=st.sampled_from(list(ANSWERS)))
def test_options_and_an_answer_column(read_back, layout, container, triples, answer):
    records = [{**OPTIONS[layout](t, o), "answer": ANSWERS[answer](o, a)} for t, o, a in triples]
    assert read_back(records, container) == triples


@pytest.mark.parametrize("layout", FLAGGED)
@pytest.mark.parametrize("container", ["json", "keyed", "jsonl.gz", "csv", "semicolons", "xlsx"])
@quick
@given(triples=question_sets())
def test_a_flag_on_each_option(read_back, layout, container, triples):
    records = [{"question": t, **FLAGGED[layout](o, a)} for t, o, a in triples]
    assert read_back(records, container) == triples


@pytest.mark.parametrize("layout", RIGHT_AND_WRONG)
@pytest.mark.parametrize("container", CONTAINERS)
@quick
@given(triples=question_sets())
def test_a_right_answer_beside_wrong_ones(read_back, layout, container, triples):
    records = [{"question": t, **RIGHT_AND_WRONG[layout](o[0], o[1:])} for t, o, _ in triples]
    assert read_back(records, container) == [(t, o, 0) for t, o, _ in triples]


@settings(quick, max_examples=150)
@given(
    triples=question_sets(st.sampled_from([*"01234ABCD"])),
    answer=st.sampled_from(["letter", "from 0", "from 1", "text"]),
    first=st.integers(0, 1),
)
def test_options_that_look_like_keys_are_read_rightly_or_refused(triples, answer, first):
    triples = triples[first:]
    records = [
        {"question": t, "options": o, "answer": ANSWERS[answer](o, a)} for t, o, a in triples
    ]
    try:
        questions = kl.load_questions(records, skip_invalid=True)
    except kl.KappaLensError:
        questions = kl.load_questions(records, answers_are=answer.replace(" ", "-"))
    assert [q.answer for q in questions] == [a for _, _, a in triples]
