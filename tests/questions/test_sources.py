"""Folders, data sets, Python objects, samples and the named benchmarks."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pandas as pd
import pytest

import kappa_lens as kl
from kappa_lens.data.splits import assign_splits, without_leaks

SPLITS = ("train", "validation", "test")
# No invented file has a real benchmark's checksum, so the downloads need an entry of their own.
BENCHMARKS = "kappa_lens.data.loaders.benchmarks"


def records(count, word="Which"):
    return [
        {"id": n, "question": f"{word} {n}?", "choices": ["x", "y", "z"], "answer": n % 3}
        for n in range(count)
    ]


def test_a_folder_keeps_its_splits_in_order_with_unique_ids(write, tmp_path):
    write(records(1), "set/test/part.json")
    write(records(2), "set/quiz_dev.json")
    write(records(3), "set/train.json")
    write(records(1), "set/draft.json")
    write({"version": 1}, "set/info.json")
    with pytest.warns(kl.KappaLensWarning, match=r"draft\.json names no split"):
        questions = kl.load_questions(tmp_path / "set")
    ids = ["train-1", "train-2", "train-3", "validation-1", "validation-2", "test-1"]
    assert [q.id for q in questions] == ids
    assert [q.split for q in questions] == [name.split("-")[0] for name in ids]
    assert questions.name == "set"
    assert kl.load_questions(tmp_path / "set/train.json")[0].split is None


@pytest.mark.parametrize("out", [".", "kappa-results", "runs/test"])
@pytest.mark.parametrize("written", [".", "reproduction"])
def test_a_folder_is_read_without_the_results_in_it(write, tmp_path, written, out):
    write(records(3), "quiz.json")
    before = kl.load_questions(tmp_path)
    stored = Path(__file__).parents[1] / "compatibility/stored/1.0.0"
    shutil.copytree(stored / written, tmp_path / out, dirs_exist_ok=True)
    assert kl.load_questions(tmp_path) == before


def test_a_users_files_may_have_the_names_of_results(write, tmp_path):
    write({"kind": "quiz", "items": records(3)}, "results.json")
    write("question,A,B,answer\nWhy?,x,y,A\n", "predictions.csv")
    with pytest.warns(kl.KappaLensWarning, match="2 tables were joined"):
        assert len(kl.load_questions(tmp_path)) == 4


@pytest.mark.parametrize("suffix", [".txt", ".data", ""])
def test_a_folder_of_json_loads_under_any_suffix(write, tmp_path, suffix):
    for n, answer in enumerate("BAB"):
        record = {"article": f"Story {n}.", "options": ["x", "y"], "answers": answer}
        write(record, f"{'train' if n else 'test'}/{n}{suffix}")
    write({"cells": [{"text": "Why?", "id": 1}]}, "train/look.ipynb")
    write(records(2), "train/old.json.bak")
    write(b"{\0\0\0\0\0\0\0\x81", "weights.bin")
    write("# Stories\n", "README.md")
    questions = kl.load_questions(tmp_path)
    assert [(q.text, q.answer, q.split) for q in questions] == [
        ("Story 1.", 0, "train"),
        ("Story 2.", 1, "train"),
        ("Story 0.", 1, "test"),
    ]
    assert questions.warnings == ()
    write('{"article": "Story', f"train/3{suffix}")
    with pytest.raises(kl.KappaLensError, match=f"train/3{suffix} is not valid JSON"):
        kl.load_questions(tmp_path)


def test_notes_beside_the_questions_are_no_data(write, tmp_path):
    write(records(3), "train.json")
    write("To train, read this first.\nThen, if you like, ask us.\n", "train_notes.txt")
    assert len(kl.load_questions(tmp_path)) == 3


def test_frames_and_data_sets_read_like_their_records(tmp_path):
    expected = list(kl.load_questions(records(3)))
    frame = pd.DataFrame(records(3)).assign(choices=lambda f: f.choices.map(np.array))
    dataset = datasets.Dataset.from_list(records(3))
    dataset.save_to_disk(str(tmp_path / "saved"))
    for source in (frame.set_index("id"), dataset, tmp_path / "saved", iter(records(3))):
        assert list(kl.load_questions(source)) == expected
    both = datasets.DatasetDict(test=dataset, train=dataset)
    assert [q.split for q in kl.load_questions(both)] == ["train"] * 3 + ["test"] * 3


def test_hub_names_reach_datasets_with_their_config(monkeypatch):
    def load_dataset(name, config):
        if (name, config) != ("org/quiz", "easy"):
            raise FileNotFoundError("no such\ndata set")
        return datasets.DatasetDict(dev=datasets.Dataset.from_list(records(3)))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [q.split for q in kl.load_questions("hf:org/quiz:easy")] == ["validation"] * 3
    with pytest.raises(kl.KappaLensError, match=r"hf:org/quiz \(no such data set\)"):
        kl.load_questions("hf:org/quiz")


def labelled_choices(*rows):
    """The layout of ARC and CommonsenseQA, from each row's labels and its answer."""
    return datasets.Dataset.from_list(
        [
            {
                "id": f"row-{n}",
                "question": f"Which {n}?",
                "question_concept": "letters",
                "choices": {"label": list(labels), "text": list("vwxyz"[: len(labels)])},
                "answerKey": answer,
            }
            for n, (labels, answer) in enumerate(rows)
        ]
    )


def test_arc_is_read_though_its_labels_change_from_row_to_row(monkeypatch):
    splits = datasets.DatasetDict(
        train=labelled_choices(("ABCD", "A")),
        test=labelled_choices(("ABCD", "D"), ("1234", "1"), ("ABC", "B"), ("1234", "3")),
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: splits)
    questions = kl.load_questions("hf:allenai/ai2_arc:ARC-Easy", table="test")
    assert [q.options[q.answer] for q in questions] == ["y", "v", "w", "x"]


def test_commonsenseqa_is_read_without_its_unanswered_test_split(monkeypatch):
    splits = datasets.DatasetDict(
        validation=labelled_choices(("ABCDE", "E"), ("ABCDE", "B")),
        test=labelled_choices(("ABCDE", "")),
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: splits)
    with pytest.warns(kl.KappaLensWarning, match="commonsense_qa:test has no answers"):
        questions = kl.load_questions("hf:tau/commonsense_qa")
    assert [(q.text, q.answer) for q in questions] == [("Which 0?", 4), ("Which 1?", 1)]


def test_questions_pass_through_and_gain_ids():
    questions = kl.load_questions(
        [kl.Question("Why?", ["x", "y"], 1), kl.Question("How?", ["x", "y"])]
    )
    assert [(q.id, q.answer) for q in questions] == [("q1", 1), ("q2", None)]


def test_a_limit_samples_each_split_in_proportion_and_in_order():
    source = {"train": records(60), "dev": records(10), "test": records(30)}
    everything, sample = list(kl.load_questions(source)), list(kl.load_questions(source, limit=20))
    assert Counter(q.split for q in sample) == {"train": 12, "validation": 2, "test": 6}
    assert sample == [q for q in everything if q in sample]
    assert sample == list(kl.load_questions(source, limit=20))
    assert sample != list(kl.load_questions(source, limit=20, seed=1))
    with pytest.raises(kl.KappaLensError, match="1 or more"):
        kl.load_questions(source, limit=0)


def test_an_unknown_name_suggests_the_closest():
    with pytest.raises(kl.KappaLensError, match="did you mean bbq-age"):
        kl.load_questions("bbq_age")


@pytest.fixture
def upstream(write, tmp_path, monkeypatch):
    """The benchmark "toy" in a folder, with both kinds of checksum and no answer that is 0."""
    row = {"question_no_option": "Why?", "options": ["x", "y"], "answer": 1}
    content = json.dumps([row | {"metadata": {"context": "c"}}]).encode()
    sha256 = "sha256:" + hashlib.sha256(content).hexdigest()
    blob = "git-blob:" + hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()
    for split in SPLITS:
        write(content, f"upstream/{split}.json")
    entry = {"path": "{split}.json", "group": "metadata.context"}
    entry |= {"train": sha256, "validation": sha256, "test": blob}
    monkeypatch.setenv("KAPPA_LENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KAPPA_LENS_DATA", raising=False)
    with mock.patch.dict(f"{BENCHMARKS}.BENCHMARKS", toy=entry):
        yield tmp_path / "upstream"


@pytest.fixture
def stop_server(upstream, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=upstream)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(f"{BENCHMARKS}.BASE_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def stop():
        server.shutdown()
        server.server_close()

    yield stop
    stop()


def test_a_download_is_cached_and_a_damaged_copy_is_fetched_again(stop_server, tmp_path):
    expected = [(split, "c", 1) for split in SPLITS]
    assert [(q.split, q.group, q.answer) for q in kl.load_questions("toy")] == expected
    (cached,) = (tmp_path / "cache").rglob("test.json")
    cached.write_text("[]")
    assert len(kl.load_questions("toy")) == 3
    stop_server()
    assert len(kl.load_questions("toy")) == 3
    cached.unlink()
    with pytest.raises(kl.KappaLensError, match=r"no connection.*KAPPA_LENS_DATA"):
        kl.load_questions("toy")


@pytest.mark.parametrize("split", ["train", "test"])
def test_changed_files_are_refused(stop_server, upstream, tmp_path, monkeypatch, split):
    (upstream / f"{split}.json").write_text("[]")
    with pytest.raises(kl.KappaLensError, match=r"http.*checksum"):
        kl.load_questions("toy")
    assert not list((tmp_path / "cache").rglob(f"{split}.json"))
    monkeypatch.setenv("KAPPA_LENS_DATA", str(upstream))
    with pytest.raises(kl.KappaLensError, match=r"upstream.*checksum"):
        kl.load_questions("toy")
    assert len(kl.load_questions("toy", table="validation")) == 1


def test_a_missing_file_names_the_status(stop_server, upstream):
    (upstream / "train.json").unlink()
    with pytest.raises(kl.KappaLensError, match="HTTP 404"):
        kl.load_questions("toy")


@pytest.mark.parametrize("container", ["dataset", "stream", "parquet", "folder"])
def test_class_labels_are_read_by_name_not_by_number(container, tmp_path):
    options = ["yes", "no", "maybe"]
    rows = [{"question": f"{n}?", "options": options, "answer": options[n % 3]} for n in range(6)]
    dataset = datasets.Dataset.from_list(rows).class_encode_column("answer")
    assert dataset.features["answer"].names == ["maybe", "no", "yes"]
    dataset.to_parquet(tmp_path / "quiz.parquet")
    dataset.save_to_disk(str(tmp_path / "saved"))
    source = {
        "dataset": dataset,
        "stream": datasets.IterableDatasetDict(test=dataset.to_iterable_dataset()),
        "parquet": tmp_path / "quiz.parquet",
        "folder": tmp_path / "saved",
    }[container]
    assert [q.answer for q in kl.load_questions(source)] == [0, 1, 2] * 2
    assert [q.answer for q in kl.load_questions(source, answers_are="from-0")] == [2, 1, 0] * 2


def test_auxiliary_training_questions_are_left_out_with_a_warning():
    rows = [{"question": f"{n}?", "choices": ["x", "y"], "answer": n % 2} for n in range(4)]
    with pytest.warns(kl.KappaLensWarning, match="Left out: .*auxiliary_train"):
        questions = kl.load_questions({"test": rows, "auxiliary_train": rows})
    assert [question.split for question in questions] == ["test"] * 4


def test_class_labels_that_are_only_numbered_are_read_as_numbers():
    rows = [{"question": f"{n}?", "options": ["x", "y"], "label": n} for n in range(2)]
    numbered = datasets.ClassLabel(names=["LABEL_0", "LABEL_1"])
    dataset = datasets.Dataset.from_list(rows).cast_column("label", numbered)
    assert [question.answer for question in kl.load_questions(dataset)] == [0, 1]


def test_a_damaged_shard_is_not_passed_over(write, tmp_path):
    write(records(3), "quiz.001")
    write('[{"question": "Wh', "quiz.002")
    with pytest.raises(kl.KappaLensError, match=r"quiz\.002 is not valid JSON"):
        kl.load_questions(tmp_path)


def about_story(number, word):
    return {"passage": f"Story {number}.", "question": word, "options": ["x", "y"], "answer": "A"}


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_questions_on_a_passage_are_a_group_even_if_each_passage_has_its_own_file(write, tmp_path):
    for number in range(20):
        write([about_story(number, "Who?"), about_story(number, "Why?")], f"{number}.txt")
    groups = Counter(question.group for question in kl.load_questions(tmp_path))
    assert groups == {f"Story {number}.": 2 for number in range(20)}


def test_a_test_question_on_a_training_passage_is_left_out():
    source = {
        "train": [about_story(number, "Who?") for number in range(20)],
        "test": [about_story(number, "Why?") for number in range(17, 25)],
    }
    kept, (note,) = without_leaks(assign_splits(kl.load_questions(source), seed=0))
    assert [q.group for q in kept if q.split == "test"] == [f"Story {n}." for n in range(20, 25)]
    assert note.startswith("3 test questions")
