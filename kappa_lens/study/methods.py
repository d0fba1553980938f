"""The methods that a study tunes and tests, and what each of them learns from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.base import Candidate, Method, Place, Rescoring, Training
from kappa_lens.edits.baselines import BASELINES, Baseline
from kappa_lens.edits.kappa import Recipe, kappa_candidates, no_edit
from kappa_lens.edits.loreft import train_loreft
from kappa_lens.engine import Engine
from kappa_lens.maths.options import Logits
from kappa_lens.probing.activations import Activations, without_options
from kappa_lens.probing.kinds import PROBES, KnowledgeProbe, MlpKnowledgeProbe, OptionProbe, Probe
from kappa_lens.probing.probes import fit_probes, knowledge_probe, option_probe
from kappa_lens.study.config import StudyConfig
from kappa_lens.study.data import StudyData
from kappa_lens.study.portable.fitter import PortableFitter
from kappa_lens.study.portable.label_free import guess_answers
from kappa_lens.study.portable.option_reader import OptionReader
from kappa_lens.study.scores import BASE
from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import one_line

LAYER_COUNTS = (1, 3, 6)


class Role(Enum):
    """What a row of the results is there for."""

    MODEL = auto()  # the unedited model
    PROBE = auto()  # reads the answer, and changes nothing
    EDIT = auto()  # one of ours, or their trained rival
    BASELINE = auto()  # a cheaper fix that an edit should beat, or a user's method
    CONTROL = auto()  # what else could explain a gain
    HELPER = auto()  # serves a verdict, and is not listed


@dataclass(frozen=True, kw_only=True)
class MethodInfo:
    """How a method or a control is named and described.

    Attributes:
        name: Its key in the results.
        title: What sentences and tables call it.
        about: What the report says under its name.
    """

    name: str
    title: str
    about: str = ""
    role: Role


class LeftOut(Exception):
    """A method or a control cannot run here. The study goes on, with this message as a warning."""


@dataclass
class FoldData:
    """What the methods of one fold may learn from. Probes are fitted when first asked for.

    Attributes:
        rows: The training and validation rows.
        prompts: Those of every split, as the engine knows them.
        chosen: The candidates that validation has chosen so far, by method.
        notes: Warnings about the guessed answers.
    """

    engine: Engine
    config: StudyConfig
    data: StudyData
    recipe: Recipe
    fitter: PortableFitter
    rows: Activations
    prompts: Sequence[Prompt]
    chosen: dict[str, Candidate] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def training(self) -> Training:
        """With the answer key, or with guesses where the study has none."""
        return self._fit(self.rows) if self.data.has_labels else self.guessed_training

    @cached_property
    def guessed_training(self) -> Training:
        """With the general reader's guesses in place of the answer key."""
        option_tokens = self.fitter.read(self.rows.prompts)
        guessed, notes = guess_answers(self.fitter.general_edit, self.rows, option_tokens)
        self.notes += notes
        return self._fit(without_options(guessed))

    @cached_property
    def mlp_training(self) -> Training:
        """With a knowledge probe that has a hidden layer."""
        return self._fit(without_options(self.rows), mlp=True)

    def probe(self, kind: type[Probe]) -> Probe:
        """Return the probe of that kind. Those that `fit_probes` made are not fitted again."""
        if kind is KnowledgeProbe:
            return knowledge_probe(self.training.probes)
        if kind is MlpKnowledgeProbe:
            return knowledge_probe(self.mlp_training.probes)
        if kind is OptionProbe:
            return option_probe(self.training.probes)
        return processes.on_first(partial(kind.fit, self.training.train, self.training.validation))

    def _fit(self, rows: Activations, mlp: bool = False) -> Training:
        fit = partial(
            fit_probes, rows, recipe=self.recipe.name, mlp=mlp, progress=self.engine.progress
        )
        # One process fits for all: machines that round differently might choose differently.
        probes = processes.on_first(fit)
        return Training(rows.split("train"), rows.split("validation"), probes, self.config.seed)


@dataclass(frozen=True, kw_only=True)
class StudyMethod(MethodInfo):
    """A method that proposes candidates, of which the study chooses one on validation.

    Attributes:
        propose: Lists its candidates. With none, it is left out.
        pool: Other methods, among all of whose candidates it chooses, in place of proposing any.
            Only those count that learned from the same answers.
        training: Picks what it learns from, and is tuned on.
        setting: The field of `StudyConfig` that turns it on, or None if every study has it.
        is_extra: Whether it runs only when `extras` names it.
        needs_labels: Whether it is left out of a study that has no answer key.
        waits: Whether it can propose only once the other methods have been tuned.
        probe: Its kind, if it is a probe that gets the probes' controls.
        compared_with: The methods and controls that the report sets it against.
        is_checked_for_harm: Whether it is tried outside the study's prompt, as the study's edit is.
        stage: The entry of `timings` that its fit counts towards.
        places: As for a `Baseline`.
        read_early: Likewise.
    """

    propose: Callable[[FoldData], Sequence[Candidate]] | None = None
    pool: Sequence[str] = ()
    training: Callable[[FoldData], Training] = attrgetter("training")
    setting: str | None = None
    is_extra: bool = False
    needs_labels: bool = True
    waits: bool = False
    probe: type[Probe] | None = None
    compared_with: Sequence[str] = ()
    is_checked_for_harm: bool = False
    stage: str = "probes"
    places: Callable[[Engine], Sequence[Place]] | None = None
    read_early: Callable[[Engine, Sequence[Prompt]], Any] | None = None


def _reading(probe: Probe) -> list[Rescoring]:
    return [Rescoring(probe.read, {"layers": [probe.best_layer]})]


def probe_method(kind: type[Probe]) -> StudyMethod:
    """Make the method that answers with a probe itself, at its best layer."""
    is_usual = kind is KnowledgeProbe
    without_question = f"choices_only{kind.control_suffix}"
    return StudyMethod(
        name=kind.name,
        title=kind.title,
        about=kind.about,
        role=Role.PROBE,
        propose=lambda fold: _reading(fold.probe(kind)),
        setting=kind.setting,
        needs_labels=not is_usual,  # which learns from guesses where there is no key
        probe=kind,
        compared_with=() if is_usual else (KnowledgeProbe.name, without_question),
    )


def _kappas(
    fold: FoldData, training: Training, count: int, alphas: Sequence[float] | None = None
) -> Sequence[Candidate]:
    config = fold.config
    alphas = alphas or config.alphas
    return kappa_candidates(
        training.probes, fold.recipe, count, config.first_layers, alphas, config.betas
    )


def kappa_method(count: int, alphas: Sequence[float] | None = None) -> StudyMethod:
    """Make the method of the paper's edit on `count` layers."""
    return StudyMethod(
        name=f"kappa-{count}",
        title=f"KAPPA, {count} layer" + ("s" if count > 1 else ""),
        role=Role.EDIT,
        propose=lambda fold: _kappas(fold, fold.training, count, alphas),
    )


def _baseline_method(baseline: Baseline) -> StudyMethod:
    return StudyMethod(
        name=baseline.name,
        title=baseline.title,
        about=baseline.about,
        role=Role.BASELINE,
        propose=lambda fold: baseline.propose(fold.training, fold.engine),
        needs_labels=baseline.needs_labels,
        stage="sweep",
        places=baseline.places,
        read_early=baseline.read_early,
    )


def users_method(name: str, method: Method) -> StudyMethod:
    """Wrap a function from `methods=`, which then counts as a baseline."""

    def propose(fold: FoldData) -> Sequence[Candidate]:
        found = method(fold.training)
        is_list = isinstance(found, Sequence) and len(found) > 0
        if not is_list or not all(isinstance(candidate, Candidate) for candidate in found):
            raise KappaLensError(
                f"The method {name!r} must return a list of kl.Edit or kl.Rescoring."
            )
        return found

    return StudyMethod(
        name=name,
        title=name,
        role=Role.BASELINE,
        propose=propose,
        needs_labels=False,
        stage="sweep",
    )


def _label_free_kappas(fold: FoldData) -> list[Candidate]:
    training = fold.guessed_training
    return [no_edit(training.probes), *_kappas(fold, training, 1)]


def _general_reader(fold: FoldData) -> list[Rescoring]:
    # A user's hooks may rely on the study's prompts, so they never meet the general set here.
    if fold.engine.model.user_points or fold.fitter.general_edit is None:
        return []
    # `score` must not refer to the fold, which holds it: a cycle would keep the model in memory.
    reader, fitter = OptionReader.of(fold.fitter.general_edit), fold.fitter
    # A rescoring is given copies of the prompts, without their answers.
    originals = {prompt.tokens: prompt for prompt in fold.prompts}

    def score(rows: Activations) -> Logits:
        prompts = [originals[prompt.tokens] for prompt in rows.prompts]
        return reader.scores(fitter.read(prompts))

    return [Rescoring(score, {"layers": [reader.layer]})]


def _portable_kappa(fold: FoldData) -> list[Candidate]:
    """Return one candidate, since the fit has already weighed it on validation."""
    train = fold.fitter.read(fold.training.train.prompts)
    validation = fold.fitter.read(fold.training.validation.prompts)
    with_general = not fold.engine.model.user_points
    return [fold.fitter.fit({fold.data.name: (train, validation)}, with_general=with_general)]


def _loreft(fold: FoldData) -> Sequence[Candidate]:
    (layer,) = fold.chosen["kappa-1"].settings["layers"]
    try:
        return train_loreft(fold.training, fold.engine, layer)
    except RuntimeError as error:  # from a hook that works in place, say
        problem = f"The model gave no gradients ({one_line(error)})"
        raise LeftOut(f"{problem}, so LoReFT was left out.") from error


UNEDITED = StudyMethod(
    name=BASE,
    title="the unedited model",
    about="the unedited model",
    role=Role.MODEL,
    propose=lambda fold: [no_edit(fold.training.probes)],
    needs_labels=False,
)
KNOWLEDGE_PROBE = probe_method(KnowledgeProbe)
OPTION_PROBE = probe_method(OptionProbe)
KAPPAS = [kappa_method(count) for count in LAYER_COUNTS]
BASELINE_METHODS = [_baseline_method(baseline) for baseline in BASELINES]
LABEL_FREE_PROBE = StudyMethod(
    name="label_free_probe",
    title="the label-free probe",
    about="fitted without the answer key",
    role=Role.PROBE,
    propose=lambda fold: _reading(knowledge_probe(fold.guessed_training.probes)),
    training=attrgetter("guessed_training"),
    setting="label_free",
    needs_labels=True,  # without them it is the knowledge probe
)
LABEL_FREE_KAPPA = StudyMethod(
    name="kappa-label-free",
    title="label-free KAPPA",
    about="fitted and tuned without the answer key",
    role=Role.EDIT,
    propose=_label_free_kappas,
    training=attrgetter("guessed_training"),
    setting="label_free",
    needs_labels=False,
    compared_with=("cyclic", "pride"),
)
KAPPA = StudyMethod(
    name="kappa",
    title="KAPPA",
    about="validation's choice of edit",
    role=Role.EDIT,
    pool=[method.name for method in (UNEDITED, *KAPPAS, LABEL_FREE_KAPPA)],
    needs_labels=False,
    compared_with=(KnowledgeProbe.name, "cloze", "model_plus_shortcut"),
)
MLP_KAPPA = replace(
    kappa_method(1),
    name="kappa-mlp",
    title="KAPPA on the MLP probe",
    about="reads the MLP probe",
    propose=lambda fold: _kappas(fold, fold.mlp_training, 1),
    training=attrgetter("mlp_training"),
    setting="mlp",
    compared_with=(KAPPA.name,),
)
GENERAL_PROBE = StudyMethod(
    name="general_probe",
    title="the general reader",
    about="reads each option, and was fitted on other questions",
    role=Role.PROBE,
    propose=_general_reader,
    setting="portable",
    compared_with=(OptionProbe.name, "cloze"),
    stage="portable",
)
PORTABLE_KAPPA = StudyMethod(
    name="kappa-portable",
    title="portable KAPPA",
    about="chooses among the labels, in any prompt",
    role=Role.EDIT,
    propose=_portable_kappa,
    setting="portable",
    compared_with=(KAPPA.name, OptionProbe.name, "cloze"),
    is_checked_for_harm=True,
    stage="portable",
)
LOREFT = StudyMethod(
    name="loreft",
    title="LoReFT",
    about="a low-rank edit, trained by gradient descent",
    role=Role.EDIT,
    propose=_loreft,
    is_extra=True,
    waits=True,  # for the layer of kappa-1
    compared_with=(KAPPA.name, PORTABLE_KAPPA.name),
    is_checked_for_harm=True,
    stage="loreft",
)

# In the order of the results. A user's methods go between the two lists.
FIRST_METHODS = [UNEDITED, KNOWLEDGE_PROBE, KAPPA, *KAPPAS, *BASELINE_METHODS]
FURTHER_METHODS = [
    LABEL_FREE_PROBE,
    LABEL_FREE_KAPPA,
    *(probe_method(kind) for kind in PROBES if kind is not KnowledgeProbe),
    MLP_KAPPA,
    GENERAL_PROBE,
    PORTABLE_KAPPA,
    LOREFT,
]


def study_edit(config: StudyConfig) -> StudyMethod:
    """Return the method whose edit is `study.kappa`."""
    return LABEL_FREE_KAPPA if config.label_free else KAPPA
