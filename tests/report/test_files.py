import csv
import errno
import itertools
import json
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command import main

import kappa_lens as kl
from kappa_lens import KappaLensError
from kappa_lens.report.folder import check_writable, write_files
from kappa_lens.utils.disk.files import write_file
from kappa_lens.utils.text import public_name, without_folders

NAMES = {"report.html", "results.json", "predictions.csv", "doubt.csv", "kappa.safetensors"}
STORED = Path(__file__).parents[1] / "compatibility/stored"


@pytest.fixture(scope="module")
def write():
    """Writes a stored study's files, with other results or another table of doubt."""
    study = kl.Study.load(STORED / "1.0.0/study.safetensors")
    plain = {"doubt": None, "layers": [], "sweep": []}  # figures would only take time

    def write_report(folder, results=None, **parts):
        parts["results"] = study.results | plain | (results or {})
        replace(study, coordinates=pd.DataFrame(), **parts).write_report(folder)

    write_report.study = study
    return write_report


def check(folder):
    """The command checks its folder first, and then stops for want of questions."""
    assert main(["run", "--out", str(folder), "--data", "absent.csv"]) == 1


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_all_files_with_ordinary_permissions(write, tmp_path):
    folder = tmp_path / "new" / "out"
    write(folder)
    assert set(contents(folder)) == NAMES
    (ordinary := tmp_path / "ordinary").touch()
    assert {path.stat().st_mode for path in folder.iterdir()} == {ordinary.stat().st_mode}


def test_json_is_strict(write, tmp_path):
    values = [np.nan, -np.inf, np.float32("nan"), pd.NA, np.int64(3), np.True_, "é\ud800"]
    write(tmp_path, {"extra": {"values": values}})
    read = json.loads((tmp_path / "results.json").read_bytes(), parse_constant=pytest.fail)
    assert read["extra"] == {"values": [None, None, None, None, 3, True, "é\ud800"]}


def test_formulas_are_neutralised_and_nothing_else_changes(write, tmp_path):
    formulas = ["=cmd", "+a", "-2+3", "@SUM(A1)", " =1", "\tx", "\rx"]
    harmless = ["-5", "+1.5e3", "a=b", 'é, "b"\nc', "a\r=b", ""]
    texts = formulas + harmless
    frame = pd.DataFrame({"=text": texts, "answer": -1, "mixed": [1] + [None] * 12}, index=[0] * 13)
    frame["mixed"] = frame["mixed"].astype("Int64").astype(object)
    before = frame.copy()
    write(tmp_path, doubt=frame)
    with (tmp_path / "doubt.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=text", "answer", "mixed"]
    assert [row[0] for row in rows] == [f"'{text}" for text in formulas] + harmless
    assert [row[1:] for row in rows[:2]] == [["-1", "1"], ["-1", ""]]
    pd.testing.assert_frame_equal(frame, before)


def test_a_full_disk_leaves_earlier_results_and_nothing_else(write, tmp_path, monkeypatch):
    write(tmp_path)
    earlier, write_bytes = contents(tmp_path), Path.write_bytes

    def fail_on_the_last_file(path, content):
        write_bytes(path, content[:3])
        if "kappa" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_last_file)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(KappaLensError, match="No space left"):
            write(folder, {"model": "another"})
    assert contents(tmp_path) == earlier


def test_checking_changes_nothing(write, tmp_path):
    write(tmp_path)
    earlier = contents(tmp_path)
    check(tmp_path)
    check(tmp_path / "new" / "out")
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize(
    ("folder", "message"),
    [("file", "is a file"), ("file/out", "is a file"), ("taken", "results.json there is a folder")],
)
def test_something_in_the_way(write, tmp_path, capsys, folder, message):
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "results.json").mkdir(parents=True)
    with pytest.raises(KappaLensError, match=message):
        write(tmp_path / folder)
    check(tmp_path / folder)
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.rglob("*"))) == 3


def test_a_read_only_folder(tmp_path, monkeypatch, capsys):
    # Simulated, because file modes do not stop root.
    def refuse(**_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    check(tmp_path / "new")
    assert "Permission denied" in capsys.readouterr().err
    assert not contents(tmp_path)


@pytest.fixture(scope="module")
def write_another(write):
    """A study that differs in every file."""
    study = write.study
    parts = {"doubt": study.doubt[:1], "predictions": study.predictions[:1]}
    parts["edits"] = {"kappa-label-free": study.edits["kappa-3"]}
    return lambda folder: write(folder, {"model": "another"}, **parts)


def visible(folder):
    """With an edit's settings for its bytes, whose order varies."""
    found = {name: text for name, text in contents(folder).items() if not name.startswith(".")}
    if "kappa.safetensors" in found:
        found["kappa.safetensors"] = kl.Kappa.load(folder / "kappa.safetensors").settings
    return found


def test_a_kill_at_any_rename_leaves_one_study_and_says_if_it_is_not_whole(
    write, write_another, tmp_path, monkeypatch
):
    write(folder := tmp_path / "out")
    old, moments, rename = visible(folder), [], os.replace

    def noting(*paths):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        rename(*paths)

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", noting)
        write_another(folder)
    new = visible(folder)
    assert all(old[name] != new[name] for name in NAMES)
    for moment in moments:
        if (found := visible(moment)) != old:
            assert b"results are incomplete" in found.pop("report.html")
            assert any(all(found[name] == study[name] for name in found) for study in (old, new))
    write_another(moments[-2])
    assert {path.name for path in moments[-2].iterdir()} == NAMES | {"earlier"}
    assert all(visible(kept(moment)[0]) == old for moment in moments)


@pytest.mark.parametrize("error", [KeyboardInterrupt, PermissionError])
def test_ctrl_c_or_a_locked_file_at_any_rename_leaves_the_earlier_study(
    write, write_another, tmp_path, monkeypatch, error
):
    write(tmp_path)
    earlier, rename = contents(tmp_path), os.replace
    for failing in range(10):
        calls = itertools.count()

        def fail_once(*paths, calls=calls, failing=failing):
            if next(calls) == failing:
                raise error
            rename(*paths)

        monkeypatch.setattr(os, "replace", fail_once)
        with pytest.raises((KeyboardInterrupt, KappaLensError)):
            write_another(tmp_path)
        assert contents(tmp_path) == earlier
        assert {path.name for path in tmp_path.iterdir()} == NAMES


def kept(folder):
    return sorted((folder / "earlier").glob("*"))


def test_an_earlier_study_is_kept_unless_it_is_the_same(write, write_another, tmp_path):
    write(tmp_path)
    write(tmp_path, {"seconds": 1.5})
    assert not kept(tmp_path)
    first = contents(tmp_path)
    write_another(tmp_path)
    second = contents(tmp_path)
    write(tmp_path)
    assert list(map(contents, kept(tmp_path))) == [first, second]


def test_a_report_that_the_user_changed_is_kept(write, tmp_path):
    write(tmp_path)
    (report := tmp_path / "report.html").write_bytes(notes := report.read_bytes() + b"my notes")
    os.utime(report, (later := report.stat().st_mtime + 60, later))
    write(tmp_path)
    assert (kept(tmp_path)[0] / "report.html").read_bytes() == notes


def test_files_that_a_new_study_lacks_go_with_the_old_one(write, tmp_path):
    stored = STORED / "1.1.0"
    shutil.copytree(stored / "reproduction", tmp_path, dirs_exist_ok=True)
    shutil.copy(stored / "kappa-portable.safetensors", tmp_path)
    earlier = contents(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    write(tmp_path)
    assert set(contents(tmp_path)) == NAMES | {"notes.txt"}
    assert list(map(contents, kept(tmp_path))) == [earlier]


@pytest.mark.parametrize("name", sorted(NAMES))
def test_a_file_of_the_users_is_refused_before_any_work(write, tmp_path, capsys, name):
    (tmp_path / name).write_text(mine := "question,A,B,answer\nUp?,sky,soil,A\n")
    with pytest.raises(KappaLensError, match=f"{name} there is not a file that kappa_lens wrote"):
        write(tmp_path)
    assert main(["run", "--out", str(tmp_path), "--data", str(tmp_path / name)]) == 1
    assert "not a file that kappa_lens wrote" in capsys.readouterr().err
    assert contents(tmp_path) == {name: mine.encode()}


@pytest.mark.parametrize("release", sorted(folder.name for folder in STORED.iterdir()))
@pytest.mark.parametrize("part", [".", "reproduction"])
def test_every_releases_results_are_recognised_and_kept(write, tmp_path, release, part):
    for path in (STORED / release / part).iterdir():
        if path.suffix in (".csv", ".json") or path.name == "kappa.safetensors":
            shutil.copy(path, tmp_path)
    earlier = contents(tmp_path)
    write(tmp_path, {"model": "another"})
    assert list(map(contents, kept(tmp_path))) == [earlier]


def test_a_users_table_with_our_header_stays_where_it_is(write, write_another, tmp_path, capsys):
    write(tmp_path)
    (tmp_path / "gap.csv").write_bytes(mine := b"model,data,gap\nmine,quiz,0.2\n")
    write_another(tmp_path)
    assert contents(tmp_path)["gap.csv"] == mine
    assert main(["reproduce", "--out", str(tmp_path), "--data", "absent.csv"]) == 1
    assert "gap.csv there is not a file that kappa_lens wrote" in capsys.readouterr().err


def test_a_file_in_the_place_of_the_earlier_runs_is_refused_before_any_work(tmp_path, capsys):
    (tmp_path / "earlier").write_text("mine")
    check(tmp_path)
    assert "earlier there is a file" in capsys.readouterr().err


@pytest.mark.parametrize("name", sorted(NAMES))
def test_free_answers_do_not_replace_a_part_of_a_study(write, tmp_path, capsys, name):
    write(tmp_path)
    earlier = contents(tmp_path)
    flags = ["--kappa", str(STORED / "1.0.0/kappa-3.safetensors"), "--out", str(tmp_path / name)]
    assert main(["generate", "--ask", "Why?", "--model", str(tmp_path), *flags]) == 1
    assert f"{name} there is part of an earlier run's results" in capsys.readouterr().err
    assert contents(tmp_path) == earlier


def test_two_writers_of_one_file_both_succeed_and_only_old_drafts_go(tmp_path):
    path, abandoned = tmp_path / "study", tmp_path / f".study.{'0' * 16}.tmp"
    abandoned.touch()
    os.utime(abandoned, (0, 0))

    def overtaken():
        yield b"the slower "
        write_file(path, b"the faster one")
        yield b"one"

    write_file(path, overtaken())
    assert contents(tmp_path) == {"study": b"the slower one"}


def test_runs_that_finish_together_each_leave_one_whole_study(tmp_path):
    def finish(number):
        results = json.dumps({"kind": "results", "number": number})
        page = f'href="data:,">\n<title>KAPPA {number}'
        table = f"id,rotation,doubt,{number}"
        check_writable(tmp_path)
        write_files(tmp_path, {"report.html": page, "results.json": results, "doubt.csv": table})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(finish, range(10, 40)))
    numbers = [
        {re.findall(rb"\d+", content)[-1] for content in contents(folder).values()}
        for folder in (tmp_path, *kept(tmp_path))
    ]
    assert sorted(int(number) for (number,) in numbers) == list(range(10, 40))


def test_a_folder_named_snapshots_is_not_taken_for_the_hubs_cache():
    assert public_name("/home/ann/snapshots/step-100") == "./step-100"


def test_no_kind_of_path_survives_in_a_recorded_failure(tmp_path):
    (spaced := tmp_path / "Ann Smith" / "my runs").mkdir(parents=True)
    for path in (spaced / "best", "../../ann/best", r"C:\Users\ann\best", "C:/Users/ann/best"):
        message = f"{path} on org/model failed: no {str(path)!r}"
        assert without_folders(message) == "./best on org/model failed: no './best'"
