"""A change to the code's shape moves no number and adds no pass."""

import json

import pytest
import tiny
from golden.runs import GOLDEN, RUNS, record


@pytest.mark.slow
@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="an earlier Bridge takes other paths")
@pytest.mark.parametrize("name", RUNS)
def test_a_whole_run_is_as_recorded(name, model_folder, tmp_path):
    found, recorded = record(name, model_folder, tmp_path), json.loads(GOLDEN.read_text())[name]
    assert (found["passes"], found["tokens"]) == (recorded["passes"], recorded["tokens"])
    for key, numbers in recorded["numbers"].items():
        expected = pytest.approx(numbers, rel=0.02, abs=0.002, nan_ok=True)
        assert found["numbers"][key] == expected, key
