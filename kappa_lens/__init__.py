"""Measure and close the gap between what a language model knows and what it answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kappa_lens import experiments as experiments
    from kappa_lens import figures as figures
    from kappa_lens.activations import Activations as Activations
    from kappa_lens.analyses.attribution import attribute_gap as attribute_gap
    from kappa_lens.analyses.evaluation import evaluate as evaluate
    from kappa_lens.analyses.generation import generate as generate
    from kappa_lens.analyses.trace import trace_question as trace_question
    from kappa_lens.collection import collect as collect
    from kappa_lens.doubt import measure_doubt as measure_doubt
    from kappa_lens.errors import KappaLensError as KappaLensError
    from kappa_lens.errors import KappaLensWarning as KappaLensWarning
    from kappa_lens.measures import measure_gap as measure_gap
    from kappa_lens.measures import measure_geometry as measure_geometry
    from kappa_lens.methods.edit import Edit as Edit
    from kappa_lens.methods.kappa import Kappa as Kappa
    from kappa_lens.methods.kappa import fit_kappa as fit_kappa
    from kappa_lens.methods.method import Rescoring as Rescoring
    from kappa_lens.models.load import load_model as load_model
    from kappa_lens.probes import Probes as Probes
    from kappa_lens.probes import fit_probes as fit_probes
    from kappa_lens.prompts import PromptFormat as PromptFormat
    from kappa_lens.questions.load import load_questions as load_questions
    from kappa_lens.questions.question import Question as Question
    from kappa_lens.study.result import Study as Study
    from kappa_lens.study.run import run_study as run_study

# Loaded on first use, so that reading questions and `--help` need no torch.
_HOMES = {
    "Activations": "activations",
    "Edit": "methods.edit",
    "Kappa": "methods.kappa",
    "KappaLensError": "errors",
    "KappaLensWarning": "errors",
    "Probes": "probes",
    "PromptFormat": "prompts",
    "Question": "questions.question",
    "Rescoring": "methods.method",
    "Study": "study.result",
    "attribute_gap": "analyses.attribution",
    "collect": "collection",
    "evaluate": "analyses.evaluation",
    "fit_kappa": "methods.kappa",
    "fit_probes": "probes",
    "generate": "analyses.generation",
    "load_model": "models.load",
    "load_questions": "questions.load",
    "measure_doubt": "doubt",
    "measure_gap": "measures",
    "measure_geometry": "measures",
    "run_study": "study.run",
    "trace_question": "analyses.trace",
}
_MODULES = ("experiments", "figures")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"kappa_lens.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'kappa_lens' has no attribute {name!r}")
    return getattr(import_module(f"kappa_lens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
