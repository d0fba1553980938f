import json
import shutil

import pandas as pd
import pytest
import tiny
from report.browser import check_report

from kappa_lens._cli import main
from kappa_lens._cli.reproduce import EXPERIMENTS
from kappa_lens._engine import load
from kappa_lens.experiments import _reproduction


def write_set(path, questions):
    rows = [
        {"question": q.text, "options": q.options, "answer": q.options[q.answer]} for q in questions
    ]
    path.write_text(json.dumps(rows))
    return str(path)


@pytest.fixture(scope="module")
def command(model_folder, tmp_path_factory):
    folder, questions = tmp_path_factory.mktemp("sets"), tiny.questions(28)
    sets = [
        write_set(folder / "<img src=x>.json", questions[:14]),
        write_set(folder / "b.json", questions[14:]),
    ]
    flags = [
        "--model",
        str(model_folder),
        "--data",
        sets[0],
        "--data",
        sets[1],
        "--max-new-tokens",
        "3",
    ]
    return lambda out, *more: main(["reproduce", *flags, "--out", str(out), *more])


@pytest.fixture(scope="module")
def whole(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert command(out) == 0
    return out


def tables(folder):
    return {path.stem: path.read_text() for path in folder.glob("*.csv")}


def test_every_experiment_gets_a_table_and_a_figure(whole):
    assert set(tables(whole)) == set(EXPERIMENTS)
    assert len(pd.read_csv(whole / "transfer.csv")) == 2 * 2 * 2
    assert len(pd.read_csv(whole / "formats.csv")) == 4 * 4 * 2
    results = json.loads((whole / "results.json").read_text(), parse_constant=pytest.fail)
    assert (results["format"], results["failures"], len(results["claims"])) == (1, [], 14)
    text = check_report(whole / "report.html")
    for part in ("Too little data to tell", "Llama 3.1 8B", "reference_match", "<img src=x>.json"):
        assert part in text


def test_a_finished_run_needs_no_model(command, whole, tmp_path, monkeypatch):
    shutil.copytree(whole / "parts", tmp_path / "parts")
    monkeypatch.setattr(load, "load_model", lambda *a, **k: pytest.fail("the model was loaded"))
    assert command(tmp_path) == 0
    assert tables(tmp_path) == tables(whole)


def test_a_stopped_run_resumes_with_the_same_results(command, whole, tmp_path, monkeypatch):
    calls, rows = [], _reproduction._ON_ONE_SET["layers"]

    def stop_once(subject):
        calls.append(subject.labels["data"])
        if len(calls) == 2:
            raise SystemExit
        return rows(subject)

    monkeypatch.setitem(_reproduction._ON_ONE_SET, "layers", stop_once)
    chosen = "--experiments", "main,layers,transfer"
    with pytest.raises(SystemExit):
        command(tmp_path, *chosen)
    next(tmp_path.glob("parts/*/main.*")).write_bytes(b"cut short")
    assert command(tmp_path, *chosen) == 0
    assert calls == ["<img src=x>.json", "b.json", "b.json"]
    for name in ("main", "layers", "transfer"):
        found, expected = (pd.read_csv(folder / f"{name}.csv") for folder in (tmp_path, whole))
        pd.testing.assert_frame_equal(found, expected, atol=1e-4)


def test_other_settings_never_reuse_parts(command, whole, tmp_path):
    shutil.copytree(whole / "parts", tmp_path / "parts")
    assert command(tmp_path, "--experiments", "gap", "--protocol", "paper") == 0
    assert tables(tmp_path)["gap"] != tables(whole)["gap"]


def test_a_failing_set_or_model_does_not_lose_the_others(command, whole, tmp_path, capsys):
    shutil.copytree(whole / "parts", tmp_path / "parts")
    long = [type(q)(q.text + " ox" * 300, q.options, q.answer) for q in tiny.questions(14)]
    bad = (
        "--data",
        "absent.csv",
        "--data",
        write_set(tmp_path / "long.json", long),
        "--model",
        str(tmp_path),
    )
    assert command(tmp_path, *bad) == 1
    assert tables(tmp_path) == tables(whole)
    failures = " ".join(json.loads((tmp_path / "results.json").read_text())["failures"])
    for part in ("absent.csv", "context holds 256", "no config.json"):
        assert part in failures
    assert "parts failed" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "flags", [("--experiments", "mian"), ("--protocol", "ours"), ("--judge", "nope")]
)
def test_bad_flags_end_in_one_line(command, tmp_path, capsys, flags):
    assert command(tmp_path / "out", *flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert flags[1] in line
    assert not (tmp_path / "out").exists()
