"""Score the edit that needs no key on a study's test prompts, from what the study has cached."""

from collections.abc import Sequence
from typing import Any

import kappa_lens as kl
from kappa_lens.maths.intervals import paired_interval
from kappa_lens.maths.options import accuracy
from kappa_lens.study.catalogue import methods_for
from kappa_lens.study.data import StudyData
from kappa_lens.study.portable.weighing import Evidence
from kappa_lens.study.runner import StudyRunner, engine_for


def score(model: Any, questions: Sequence[kl.Question]) -> dict[str, Any]:
    """Return the row that `kl.evaluate` gives for `study.general`, without its further pass."""
    config = kl.StudyConfig()
    data = StudyData.of(questions, config)
    engine = engine_for(model, config, data, (), True)
    runner = StudyRunner(engine, config, data, methods_for(config, data))
    edit = runner.fitter.general_edit
    rows = runner.fitter.read(runner.prompts_in(data.folds[0], "test"))
    evidence = Evidence.of(edit, rows)
    gain = paired_interval(evidence.gains(edit).numpy(), evidence.clusters)
    return {
        "name": "no-key",
        "settings": edit.settings,
        "accuracy": accuracy(evidence.logits(edit), rows.answers),
        **gain.columns(),
    }
