"""A change to the code's shape moves no number and adds no pass."""

import json

import pytest
import tiny
from golden.runs import GOLDEN, RUNS, record

pytestmark = pytest.mark.slow


@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="an earlier Bridge takes other paths")
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.exhaustive("default")
def test_a_whole_run_is_as_recorded(name, model_folder, tmp_path):
    found, recorded = record(name, model_folder, tmp_path), json.loads(GOLDEN.read_text())[name]
    assert found["passes"] <= recorded["passes"]
    assert found["tokens"] <= recorded["tokens"]
    assert found["numbers"].pop("verdicts", None) == recorded["numbers"].pop("verdicts", None)
    pairs = [
        (key, now, pytest.approx(then, rel=0.02, abs=0.002, nan_ok=True))
        for key, numbers in recorded["numbers"].items()
        for now, then in zip(found["numbers"][key], numbers, strict=True)
    ]
    moved = [(key, now, then) for key, now, then in pairs if now != then]
    # A reproduction's smallest fits have ties, which each processor's rounding breaks its own way.
    assert len(moved) <= (len(pairs) // 25 if name == "reproduce" else 0), moved
