"""Write one small file of every stored format, with a tiny random model.

    PYTHONPATH=tests python tests/compatibility/samples.py tests/compatibility/stored/VERSION

Do so for a release that changes a format. Never rewrite an earlier release's folder.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import tiny
from command import main

import kappa_lens as kl
from kappa_lens.edits import loreft

QUESTIONS = tiny.questions(24)


def write_samples(folder):
    folder = Path(folder).resolve()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),  # so that the files name no machine's folders
        warnings.catch_warnings(action="ignore", category=kl.KappaLensWarning),
    ):
        model = kl.load_model(tiny.save("tiny"), device="cpu")
        sweep = {"first_layers": [1], "alphas": [3], "betas": [1], "progress": False}
        # With this seed KAPPA edits, so that every part of the results is filled.
        extras = {"label_free": True, "mlp": True, "extras": ["all"], "seeds": 2}
        with patch.object(loreft, "FEWEST_STEPS", 8):
            study = kl.run_study(model, QUESTIONS, seed=5, **extras, **sweep)
        study.save(folder / "study.safetensors")
        study.probes.save(folder / "probes.safetensors")
        study.write_report(folder)
        for name in ("kappa-3", "kappa-mlp"):
            study.edits[name].save(folder / f"{name}.safetensors")
        _portable(model, study, folder)
        _reproduce(folder)
    for page in folder.rglob("report.html"):  # megabytes of plotly.js, and never read back
        page.unlink()
    return folder


def _portable(model, study, folder):
    """At a fixed strength, since on this model validation may choose no edit."""
    edit = replace(study.edits["kappa-portable"], alpha=3.0)
    edit.save(folder / "portable.safetensors")
    prompts = kl.collect(model, QUESTIONS[:2], progress=False).prompts
    logits = [tiny.option_logits(model, prompt, edit).tolist() for prompt in prompts]
    (folder / "portable-logits.txt").write_text(json.dumps(logits))


def _reproduce(folder):
    rows = [{"question": q.text, "options": q.options, "answer": q.answer} for q in QUESTIONS[:12]]
    Path("quiz.json").write_text(json.dumps(rows))
    out = folder / "reproduction"
    flags = ["--model", "tiny", "--data", "quiz.json", "--max-new-tokens", "2", "--out", str(out)]
    assert main(["reproduce", *flags]) == 0
    shutil.rmtree(out / "parts")


if __name__ == "__main__":
    os.environ["KAPPA_LENS_NO_CACHE"] = "1"
    with tiny.small_general_set():
        write_samples(sys.argv[1])
