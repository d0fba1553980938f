"""The parts of a study that run only on request."""

from collections.abc import Collection, Sequence

from kappa_lens.data.questions import Question
from kappa_lens.data.splits import category_groups
from kappa_lens.utils.errors import KappaLensError

EXTRAS = ("few_shot", "true_false", "label_curve", "held_out_categories", "loreft")


def checked_extras(
    extras: Sequence[str],
    questions: Sequence[Question],
    splits: Sequence[Sequence[str]],
    has_labels: bool,
    controls: bool,
    methods: Collection[str],
) -> list[str]:
    """Those that were asked for. "all" leaves out `held_out_categories` where there are none."""
    extras = [extras] if isinstance(extras, str) else list(extras)
    if unknown := [name for name in extras if name not in (*EXTRAS, "all")]:
        raise KappaLensError(f"Unknown extra {unknown[0]!r}; use all, or {', '.join(EXTRAS)}.")
    if not extras:
        return []
    wanted = [name for name in EXTRAS if name in extras or "all" in extras]
    if "held_out_categories" in wanted and not _can_hold_out(questions, splits):
        if "held_out_categories" in extras:
            raise KappaLensError(
                "held_out_categories needs two or more categories among the training and among "
                "the validation questions; name their column with --column category=NAME."
            )
        wanted.remove("held_out_categories")
    if not has_labels:
        raise KappaLensError("The extras need the answer key; add the answers, or drop --extras.")
    if not controls and wanted != ["loreft"]:
        raise KappaLensError(f"{wanted[0]} is one of the controls; drop it, or leave those on.")
    if "loreft" in wanted and "loreft" in methods:
        raise KappaLensError("The name 'loreft' is taken; give your method another.")
    return wanted


def _can_hold_out(questions: Sequence[Question], splits: Sequence[Sequence[str]]) -> bool:
    groups = category_groups(questions)
    return all(
        len({group for group, split in zip(groups, fold, strict=True) if split == name}) > 1
        for fold in splits
        for name in ("train", "validation")
    )
