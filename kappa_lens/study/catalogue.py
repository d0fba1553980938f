"""Every built-in method and control by name, and which of them a study runs."""

from collections.abc import Mapping, Sequence

from kappa_lens.report.captions import Caption, Captions, capitalised
from kappa_lens.study.config import BANDS, HARM, StudyConfig
from kappa_lens.study.controls.base import Control
from kappa_lens.study.controls.probes import LABEL_CURVE
from kappa_lens.study.controls.run import CONTROL_INFOS, CONTROLS
from kappa_lens.study.data import StudyData
from kappa_lens.study.methods import (
    BASELINE_METHODS,
    FIRST_METHODS,
    FURTHER_METHODS,
    MethodInfo,
    Role,
    StudyMethod,
    users_method,
)
from kappa_lens.study.scores import CHANCE, COMMONEST_SLOT
from kappa_lens.utils.errors import KappaLensError

_METHODS = [*FIRST_METHODS, *FURTHER_METHODS]
_GUESSES = [
    MethodInfo(name=CHANCE, title="chance", role=Role.HELPER),
    MethodInfo(name=COMMONEST_SLOT, title="always picking the commonest slot", role=Role.HELPER),
]
_BY_NAME: dict[str, MethodInfo] = {
    info.name: info for info in (*_METHODS, *CONTROL_INFOS, *_GUESSES)
}
# A method's name is also that of its column in the predictions.
_OTHER_COLUMNS = {"id", "rotation", "text", "answer", "options", "group", "category"}

_EXTRA_CONTROLS = [*(control.name for control in CONTROLS if control.is_extra), LABEL_CURVE]
_EXTRAS = [*_EXTRA_CONTROLS, *(method.name for method in _METHODS if method.is_extra)]


def title_of(name: str) -> str:
    """Return what a sentence calls a method or a control. A user's method goes by its name."""
    return _BY_NAME[name].title if name in _BY_NAME else name


def captions() -> Captions:
    """Describe the methods and the listed controls, for the report."""

    def caption(info: MethodInfo) -> Caption:
        return Caption(capitalised(info.title.removeprefix("the ")), info.about)

    return Captions(
        methods={method.name: caption(method) for method in _METHODS},
        controls={info.name: caption(info) for info in CONTROL_INFOS if info.role is Role.CONTROL},
    )


def methods_for(config: StudyConfig, data: StudyData) -> list[StudyMethod]:
    """List the methods that a study runs, in the order of its results."""
    baselines, extras = _baselines_for(config), extras_for(config, data)

    def is_wanted(method: StudyMethod) -> bool:
        if method.needs_labels and not data.has_labels:
            return False
        if method.role is Role.BASELINE:
            return method.name in baselines
        if method.is_extra:
            return method.name in extras
        return method.setting is None or getattr(config, method.setting)

    return [
        *filter(is_wanted, FIRST_METHODS),
        *_users_methods(config),
        *filter(is_wanted, FURTHER_METHODS),
    ]


def controls_for(config: StudyConfig, data: StudyData) -> list[type[Control]]:
    """List the controls that a study runs. All of them need the answer key."""
    _check_skipped(config.skip)
    if not data.has_labels:
        return []
    extras = extras_for(config, data)
    wanted = [control for control in CONTROLS if not control.is_extra or control.name in extras]
    return [control for control in wanted if config.runs(control.name)]


def _check_skipped(names: Sequence[str]) -> None:
    usual = [control for control in CONTROLS if not control.is_extra]
    known = [*(control.name for control in usual), HARM, BANDS]
    for name in names:
        if name not in known:
            raise KappaLensError(f"Unknown control {name!r} in skip; use {', '.join(known)}.")
    blind = [control.name for control in usual if control.is_blind]
    if set(blind) <= set(names):
        raise KappaLensError(
            f"The other controls build on one of {', '.join(blind)}; keep one, or leave out all "
            "the controls with --no-controls (controls=False)."
        )


def extras_for(config: StudyConfig, data: StudyData) -> list[str]:
    """List the extras that were asked for. "all" leaves out any that the questions rule out."""
    for name in config.extras:
        if name not in (*_EXTRAS, "all"):
            raise KappaLensError(f"Unknown extra {name!r}; use all, or {', '.join(_EXTRAS)}.")
    wanted = [name for name in _EXTRAS if name in config.extras or "all" in config.extras]
    for control in CONTROLS:
        if control.name in wanted and (problem := control.problem_with(data)):
            if control.name in config.extras:
                raise KappaLensError(problem)
            wanted.remove(control.name)
    if wanted and not data.has_labels:
        raise KappaLensError("The extras need the answer key; add the answers, or drop --extras.")
    for name in wanted:
        if name in _EXTRA_CONTROLS and not config.controls:
            raise KappaLensError(f"{name} is one of the controls; drop it, or leave those on.")
    return wanted


def _baselines_for(config: StudyConfig) -> list[str]:
    known = [method.name for method in BASELINE_METHODS]
    if config.baselines is None:
        return known
    if isinstance(config.baselines, str) or not set(config.baselines) <= set(known):
        raise KappaLensError(
            f"Unknown baselines in {config.baselines!r}; list any of {', '.join(known)}."
        )
    return list(config.baselines)


def _users_methods(config: StudyConfig) -> list[StudyMethod]:
    given = config.methods or {}
    if not isinstance(given, Mapping) or not all(map(callable, given.values())):
        raise KappaLensError("methods must map names to functions, such as {'mine': fit_mine}.")
    for name in given:
        if not isinstance(name, str):
            raise KappaLensError(f"A method is named {name!r}; name it with a string.")
        if name in _BY_NAME or name in _OTHER_COLUMNS:
            raise KappaLensError(f"The name {name!r} is taken; give your method another.")
    return [users_method(name, method) for name, method in given.items()]
