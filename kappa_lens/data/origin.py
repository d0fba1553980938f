"""What probes and edits were fitted on, and whether they can be trusted elsewhere.

Each carries an `origin`: its model, its prompt format, and short hashes of its questions.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kappa_lens.data.questions import SPLITS, Question, content_key
from kappa_lens.data.splits import clusters, with_ids
from kappa_lens.utils.errors import KappaLensError, warn

Origin = Mapping[str, Any]


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _content(question: Question) -> str:
    return _digest(content_key(question))


def record_of(train: Sequence[Question], validation: Sequence[Question]) -> dict[str, Any]:
    """So that later scoring can tell these questions, and their kin, from held-out ones."""
    parts = {"train": train, "validation": validation}
    groups = {str(q.group) for q in (*train, *validation) if q.group is not None}
    return {
        "fitted_on": {name: sorted(set(map(_content, part))) for name, part in parts.items()},
        "fitted_groups": sorted(map(_digest, groups)),
    }


def _fitted_on(origins: Sequence[Origin], splits: Iterable[str] = SPLITS) -> set[str]:
    records = [origin.get("fitted_on", {}) for origin in origins]
    return {digest for split in splits for record in records for digest in record.get(split, ())}


def _seen(questions: Sequence[Question], origins: Sequence[Origin]) -> list[bool]:
    """Which were fitted or tuned on, themselves or through a duplicate or their group."""
    if not questions:
        return []
    contents = _fitted_on(origins)
    groups = {digest for origin in origins for digest in origin.get("fitted_groups", ())}
    cluster_of = clusters(questions)
    touched = {
        cluster
        for cluster, question in zip(cluster_of, questions, strict=True)
        if _content(question) in contents
        or (question.group is not None and _digest(str(question.group)) in groups)
    }
    return [cluster in touched for cluster in cluster_of]


def count_seen(
    questions: Sequence[Question], origins: Sequence[Origin], by_group: bool = True
) -> int:
    if by_group:
        return sum(_seen(questions, origins))
    contents = _fitted_on(origins)
    return sum(_content(question) in contents for question in questions)


def held_out(
    questions: Sequence[Question], origins: Sequence[Origin], expected: bool = False, depth: int = 1
) -> list[Question]:
    """Those that were not fitted or tuned on, themselves or through a duplicate or their group.

    It says how many it leaves out, apart from any that are `expected` to be the fitted ones.
    """
    kept = [q for q, seen in zip(questions, _seen(questions, origins), strict=True) if not seen]
    fitted = _fitted_on(origins) if expected else set()
    if left_out := sum(_content(q) not in fitted for q in questions) - len(kept):
        warn(
            f"{left_out} test questions were fitted on, themselves or through their group, so are "
            "left out; split=None scores all.",
            depth=depth + 1,
        )
    return kept


def about_overlap(questions: Sequence[Question], origins: Sequence[Origin]) -> Iterator[str]:
    if seen := count_seen(questions, origins):
        yield (
            f"The probes were fitted or tuned on {seen} of the {len(questions)} test questions, or "
            "on members of their groups, so a gain may be memory."
        )


def about_options(most: int, origins: Sequence[Origin]) -> Iterator[str]:
    if most > (trained := min((o.get("most_options", most) for o in origins), default=most)):
        yield (
            f"Some questions have {most} options, but no training question has more than "
            f"{trained}, so the probes have learned nothing about the later ones."
        )


def select_split(
    questions: Iterable[Question], split: str | None, origins: Sequence[Origin], depth: int = 1
) -> list[Question]:
    """The questions in `split`, from the view of the probes or edits with these origins.

    "test" is those marked so, or all where none is, less any that were fitted or tuned on and the
    members of their groups.
    """
    questions = with_ids(questions)
    if split is None:
        return questions
    if split not in SPLITS:
        raise KappaLensError(f"Unknown split {split!r}; use one of {', '.join(SPLITS)}, or None.")
    marked = [question for question in questions if question.split == split]
    if split == "test":
        chosen = held_out(marked or questions, origins, expected=not marked, depth=depth + 1)
    elif used := _fitted_on(origins, [split]):
        chosen = [question for question in questions if _content(question) in used]
    else:
        chosen = marked
    if not chosen:
        raise KappaLensError(f"No question falls in the {split} split; pass split=None to use all.")
    return chosen


def require_same_stream(origin: Origin, here: Origin, depth: int = 1) -> None:
    """Probes and edits hold only in the residual stream that they were fitted on."""
    if "model" not in origin or "model" not in here:  # a user's own tensors
        return
    for key, what in (("d_model", "width"), ("n_layers", "depth")):
        if origin[key] != here[key]:
            raise KappaLensError(
                f"This was fitted on {origin['model']}, of {what} {origin[key]}, but the model has "
                f"{what} {here[key]}; fit it again on this model."
            )
    if origin["centered_weights"] != here["centered_weights"]:
        raise KappaLensError(
            "This was fitted under other weight processing, which changes the residual stream; "
            f"load the model with center_writing_weights={origin['centered_weights']}, or refit."
        )
    names = [str(d["model"]).rstrip("/").rpartition("/")[2].casefold() for d in (origin, here)]
    if names[0] != names[1]:
        note = f"This was fitted on {origin['model']}, but is applied to {here['model']}."
        warn(note, depth=depth + 1)
    elif _has_other_weights(origin.get("weights"), here.get("weights")):
        warn(
            f"This was fitted on {origin['model']} with other weights than it has now, such as "
            "another checkpoint's; fit it again, unless you mean to test how it carries over.",
            depth=depth + 1,
        )


def _has_other_weights(fitted: Origin | None, here: Origin | None) -> bool:
    if not fitted or not here or fitted["layout"] != here["layout"]:
        return False
    ours, theirs = dict(fitted["digests"]), dict(here["digests"])
    # A Bridge holds some matrices twice, whole and in parts, so one side may have more.
    pairs = ((set(ours[shape]), set(theirs[shape])) for shape in ours.keys() & theirs.keys())
    differ = any(not (one <= other or other <= one) for one, other in pairs)
    return differ or ours.get("adapter") != theirs.get("adapter")
