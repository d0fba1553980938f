import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from command import main, write_questions
from report.browser import check_report

pytestmark = pytest.mark.slow
EXPERIMENTS = {
    *("main", "portable", "gap", "geometry", "correlation", "strength", "layers"),
    *("data_efficiency", "transfer", "formats", "generation"),
}


@pytest.fixture(scope="module")
def command(model_folder, tmp_path_factory):
    folder, questions = tmp_path_factory.mktemp("sets"), tiny.questions(28)
    sets = [
        write_questions(folder / "<img src=x>.json", questions[:14]),
        write_questions(folder / "b.json", questions[14:]),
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
    assert set(tables(whole)) == EXPERIMENTS
    assert len(pd.read_csv(whole / "transfer.csv")) == 2 * 2 * 2
    assert len(pd.read_csv(whole / "formats.csv")) == 4 * 4 * 2
    results = json.loads((whole / "results.json").read_text(), parse_constant=pytest.fail)
    assert (results["format"], results["failures"], len(results["claims"])) == (1, [], 14)
    text = check_report(whole / "report.html")
    for part in ("Too little data to tell", "Llama 3.1 8B", "reference_match", "<img src=x>.json"):
        assert part in text


@pytest.mark.exhaustive
def test_there_is_one_progress_bar_and_it_fills(command, tmp_path, capsys):
    assert command(tmp_path, "--experiments", "gap,transfer,formats", "--no-cache") == 0
    shown = capsys.readouterr().err
    # Each of the two sets has a fit and three experiments.
    assert set(re.findall(r"\| \d+/(\d+) \[", shown)) == {"8"}
    assert "| 8/8 [" in shown
    assert re.search(r"b\.json: fitting.*Collecting \d+/\d+\]", shown)


def test_a_finished_run_needs_no_model(command, whole, tmp_path, monkeypatch):
    shutil.copytree(whole / "parts", tmp_path / "parts")
    monkeypatch.setattr(
        "transformers.AutoConfig.from_pretrained", lambda *a, **k: pytest.fail("loaded")
    )
    assert command(tmp_path) == 0
    assert tables(tmp_path) == tables(whole)


@pytest.mark.exhaustive
def test_a_stopped_run_resumes_with_the_same_results(command, whole, tmp_path, monkeypatch):
    written, replace = [], Path.replace

    def stop_once(draft, path):
        written.append(path.stem)
        if written.count("layers") == 2 and path.stem == "layers" and path.suffix != ".csv":
            raise SystemExit
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", stop_once)
    chosen = "--experiments", "main,layers,transfer"
    with pytest.raises(SystemExit):
        command(tmp_path, *chosen)
    next(tmp_path.glob("parts/*/main.*")).write_bytes(b"cut short")
    assert command(tmp_path, *chosen) == 0
    assert (written.count("layers"), written.count("main")) == (3 + 1, 3 + 1)  # and the CSV files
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
        write_questions(tmp_path / "long.json", long),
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


def test_an_earlier_runs_tables_are_kept_apart(command, whole, tmp_path):
    shutil.copytree(whole, tmp_path, dirs_exist_ok=True)
    assert command(tmp_path, "--experiments", "gap") == 0
    assert [path.name for path in tmp_path.glob("*.csv")] == ["gap.csv"]
    assert tables(next((tmp_path / "earlier").iterdir())) == tables(whole)


def test_no_file_shows_where_the_model_lies(whole, model_folder):
    for path in (path for path in whole.rglob("*") if path.is_file()):
        assert str(model_folder.parent).encode() not in path.read_bytes()


def test_other_weights_in_the_same_folder_never_reuse_parts(tmp_path):
    data, found = write_questions(tmp_path / "set.json", tiny.questions(14)), []
    flags = ["--model", str(tiny.save(tmp_path / "model")), "--out", str(tmp_path / "out")]
    for seed in (0, 1):
        tiny.hugging_face(seed=seed).save_pretrained(tmp_path / "model")
        assert main(["reproduce", "--data", data, "--experiments", "gap", *flags]) == 0
        found.append(tables(tmp_path / "out")["gap"])
    assert found[0] != found[1]
