"""Invented questions in the layouts of public sets, each beside its right reading."""

import json
from pathlib import Path

import pytest

import kappa_lens as kl

CASES = [path for path in Path(__file__).with_name("cases").iterdir() if len(path.suffixes) == 1]


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.parametrize("path", sorted(CASES), ids=lambda path: path.stem)
def test_it_reads_right_with_no_flags(path):
    expected = json.loads(path.with_suffix(".expected.json").read_bytes())
    assert [(q.text, sorted(q.options), q.options[q.answer]) for q in kl.load_questions(path)] == [
        (row["text"], sorted(row["options"]), row["options"][row["answer"]]) for row in expected
    ]
