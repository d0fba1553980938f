"""What probes and edits were fitted on, and whether they can be trusted elsewhere.

Each carries an `origin`: its model, its prompt format, and short hashes of its questions.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kappa_lens._errors import KappaLensError, warn
from kappa_lens._questions.question import SPLITS, Question, content_key
from kappa_lens._questions.splits import clusters, with_ids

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


def count_seen(
    questions: Sequence[Question], origins: Sequence[Origin], by_group: bool = True
) -> int:
    """How many were fitted or tuned on, themselves or through a duplicate or their group."""
    contents = _fitted_on(origins)
    seen = [_content(question) in contents for question in questions]
    if not by_group or not questions:
        return sum(seen)
    groups = {digest for origin in origins for digest in origin.get("fitted_groups", ())}
    cluster_of = clusters(questions)
    touched = {
        cluster
        for cluster, question, is_seen in zip(cluster_of, questions, seen, strict=True)
        if is_seen or (question.group is not None and _digest(str(question.group)) in groups)
    }
    return sum(cluster in touched for cluster in cluster_of)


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

    "test" is those marked so, or all where none is, less any that were fitted or tuned on. Members
    of their groups stay, with a warning, since two sets may use the same names for groups.
    """
    questions = with_ids(questions)
    if split is None:
        return questions
    if split not in SPLITS:
        raise KappaLensError(f"Unknown split {split!r}; use one of {', '.join(SPLITS)}, or None.")
    marked = [question for question in questions if question.split == split]
    if split == "test":
        used = _fitted_on(origins)
        chosen = [question for question in marked or questions if _content(question) not in used]
        if len(chosen) < len(marked):
            warn(
                f"{len(marked) - len(chosen)} test questions were fitted on, so are left out.",
                depth=depth + 1,
            )
        warn(*about_overlap(chosen, origins), depth=depth + 1)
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
    ours, theirs = fitted["digests"], here["digests"]
    # A Bridge holds some matrices twice, whole and in parts, so one side may have more.
    pairs = ((set(ours[shape]), set(theirs[shape])) for shape in ours.keys() & theirs.keys())
    differ = any(not (one <= other or other <= one) for one, other in pairs)
    return differ or ours.get("adapter") != theirs.get("adapter")
