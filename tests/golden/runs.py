"""Whole runs on a tiny model: their numbers, and what they put through the model.

    PYTHONPATH=tests python tests/golden/runs.py

rewrites golden.json. Do so only for a change that is meant to move them, and say why.
"""

import json
import os
import random
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import tiny
import torch
from command import main, write_questions

import kappa_lens as kl

GOLDEN = Path(__file__).with_name("golden.json")
STUDIES = {
    "default": {},
    "folded": {"portable": False, "folds": 3, "alphas": [1, 5], "betas": [0]},
    "label_free": {"portable": False, "label_free": True, "mlp": True, "seed": 5}
    | {"alphas": [3], "betas": [1]},
}
RUNS = [*STUDIES, "reproduce"]
_COLUMNS = ["accuracy", "gain_low", "gain_high", "agr", "kld", "edit_norm", "text_kl"]


def record(name, model_folder, scratch):
    embed = torch.nn.Embedding.forward
    with (
        patch.object(torch.nn.Embedding, "forward", autospec=True, side_effect=embed) as embedded,
        warnings.catch_warnings(action="ignore", category=kl.KappaLensWarning),
    ):
        numbers = _study(name, model_folder) if name in STUDIES else _tables(model_folder, scratch)
    tokens = [call.args[1].numel() for call in embedded.call_args_list]
    return {"passes": len(tokens), "tokens": sum(tokens), "numbers": numbers}


def _questions_with_a_planted_gap():
    """The right option is marked. A random model's stream shows the mark, and its answers don't."""
    rng, questions = random.Random(0), []
    for number in range(80):
        answer = number % 3
        letters = rng.sample("efghijklmnopqrstuvwxyz", 3)
        marks = ["++" if slot == answer else "--" for slot in range(3)]
        options = [letter + mark for letter, mark in zip(letters, marks, strict=True)]
        questions.append(kl.Question("Which of these is marked?", options, answer))
    return questions


def _study(name, model_folder):
    model = kl.load_model(model_folder, device="cpu")
    questions = _questions_with_a_planted_gap() if name == "default" else tiny.questions(40)
    study = kl.run_study(model, questions, progress=False, **STUDIES[name])
    methods = study.methods.set_index("name")[_COLUMNS].astype(float)
    return (
        {method: row.tolist() for method, row in methods.iterrows()}
        | {column: study.layers[column].tolist() for column in ("knowledge_accuracy", "kld")}
        | {control: [accuracy] for control, accuracy in study.controls.items()}
        | {"verdicts": [answer["answer"] for answer in study.results["verdict"]["answers"]]}
    )


def _tables(model_folder, scratch):
    flags = ["--model", str(model_folder), "--max-new-tokens", "2", "--out", str(scratch)]
    for name, questions in (("a", tiny.questions(20)), ("b", tiny.questions(40)[20:])):
        flags += ["--data", write_questions(scratch / f"{name}.json", questions)]
    assert main(["reproduce", *flags]) == 0
    return {
        f"{path.stem} {column}": values.tolist()
        for path in sorted(scratch.glob("*.csv"))
        for column, values in pd.read_csv(path).filter(["accuracy", "gap", "agr", "gain"]).items()
    }


def _as_text(runs):
    """A line for each list of numbers, so that a change shows in a diff."""
    text = json.dumps(runs, indent=1)
    rounded = json.loads(text, parse_float=lambda number: round(float(number), 4))
    return json.dumps(rounded, indent=1).replace("\n    ", " ").replace("\n   ]", " ]") + "\n"


if __name__ == "__main__":
    os.environ["KAPPA_LENS_NO_CACHE"] = "1"
    with tempfile.TemporaryDirectory() as folder, tiny.small_general_set():
        saved = tiny.save(Path(folder, "tiny"))
        GOLDEN.write_text(_as_text({name: record(name, saved, Path(folder)) for name in RUNS}))
