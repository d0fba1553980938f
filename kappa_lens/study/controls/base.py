"""What a control is. To add one, subclass `Control` in one of this folder's files and list it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from kappa_lens.engine import Engine
from kappa_lens.maths.options import Logits, accuracy
from kappa_lens.probing.activations import Activations
from kappa_lens.study.config import StudyConfig
from kappa_lens.study.data import StudyData
from kappa_lens.study.fold import Fold
from kappa_lens.study.methods import MethodInfo, Role
from kappa_lens.study.scores import Result

Scorer = Callable[[Activations], Logits]


@dataclass(frozen=True, kw_only=True)
class ControlInfo(MethodInfo):
    """How a control is described, and which verdicts it bears on.

    Attributes:
        is_blind: It never sees the question, so it shows what the options alone give away.
        is_cheaper_fix: An edit must beat it to "beat the cheaper fixes", as it must a blind one.
        is_witness: It is another way to ask the model, fitted to no answer. The control
            `<name>_swapped` asks in that way under another question.
    """

    role: Role = Role.CONTROL
    is_blind: bool = False
    is_cheaper_fix: bool = False
    is_witness: bool = False


@dataclass(frozen=True)
class ControlInputs:
    """The study, once its folds have been tested."""

    engine: Engine
    config: StudyConfig
    data: StudyData
    folds: Sequence[Fold]


class Control:
    """Something that could explain a probe's or an edit's gain, scored on the same test rows.

    A simple control sets the first three attributes and defines `scorer`. One with several rows
    overrides `infos` and `results`. Work that the folds share, such as a pass through the model,
    goes in `__init__`. A control that cannot run raises `LeftOut`.

    Attributes:
        name: Its accuracy is `<name>_accuracy` in the results.
        title: What sentences and tables call it.
        about: What the report says under it.
        is_blind: As in `ControlInfo`.
        is_cheaper_fix: Likewise.
        is_extra: Whether it runs only when `extras` names it.
        runs_under_hooks: False if it takes another model or another kind of prompt, on which a
            user's hooks may not work.
        cost: Its time, roughly, as a share of the time to collect all of the study's prompts.
        notes: Its warnings.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    about: ClassVar[str]
    is_blind: ClassVar[bool] = False
    is_cheaper_fix: ClassVar[bool] = False
    is_extra: ClassVar[bool] = False
    runs_under_hooks: ClassVar[bool] = True
    cost: ClassVar[float] = 0

    def __init__(self, inputs: ControlInputs) -> None:
        self.inputs = inputs
        self.notes: list[str] = []

    @classmethod
    def info(cls) -> ControlInfo:
        return ControlInfo(
            name=cls.name,
            title=cls.title,
            about=cls.about,
            is_blind=cls.is_blind,
            is_cheaper_fix=cls.is_cheaper_fix,
        )

    @classmethod
    def infos(cls) -> list[ControlInfo]:
        """Describe each row that it can give."""
        return [cls.info()]

    @classmethod
    def problem_with(cls, data: StudyData) -> str | None:
        """Say why an extra cannot run on these questions, if it cannot."""
        return None

    def scorer(self, fold: Fold) -> Scorer:
        """Return a function from rows to their option logits. It may learn from no test row."""
        raise NotImplementedError

    def results(self, fold: Fold) -> dict[str, Result]:
        """Score one fold, by the names in `infos`."""
        return {self.name: scored(self.scorer(fold), fold.activations)}


def scored(score: Scorer, rows: Activations, **details: Any) -> Result:
    """Score the test split of `rows`, and keep the logits on validation for later choices."""
    validation, test = rows.split("validation"), rows.split("test")
    return Result.of(score(test), test, validation_logits=score(validation), **details)


def best_on_validation(results: Mapping[str, Result], names: Iterable[str], fold: Fold) -> Result:
    """Return the result that was most accurate on validation, of those `names` that were run."""
    answers = fold.activations.split("validation").answers

    def validation_accuracy(name: str) -> float:
        logits = results[name].validation_logits
        assert logits is not None
        return accuracy(logits, answers)

    best = max((name for name in names if name in results), key=validation_accuracy)
    return replace(results[best], stands_for=best)
