"""Record what probes and edits were fitted on, and check where they can be trusted.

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


def _content_digest(question: Question) -> str:
    return _digest(content_key(question))


def fitted_record(train: Sequence[Question], validation: Sequence[Question]) -> dict[str, Any]:
    """Hash the fitted questions and their groups, so that scoring can tell held-out ones."""
    groups = {str(q.group) for q in (*train, *validation) if q.group is not None}
    return {
        "fitted_on": {
            "train": sorted(set(map(_content_digest, train))),
            "validation": sorted(set(map(_content_digest, validation))),
        },
        "fitted_groups": sorted(map(_digest, groups)),
    }


def _fitted_on(origins: Sequence[Origin], splits: Iterable[str] = SPLITS) -> set[str]:
    """Return the digests of the questions that were used in these splits."""
    records = [origin.get("fitted_on", {}) for origin in origins]
    return {digest for split in splits for record in records for digest in record.get(split, ())}


def _seen(questions: Sequence[Question], origins: Sequence[Origin]) -> list[bool]:
    """Flag the questions that were fitted or tuned on, or whose duplicate or group was."""
    if not questions:
        return []
    contents = _fitted_on(origins)
    groups = {digest for origin in origins for digest in origin.get("fitted_groups", ())}
    cluster_of = clusters(questions)
    touched = {
        cluster
        for cluster, question in zip(cluster_of, questions, strict=True)
        if _content_digest(question) in contents
        or (question.group is not None and _digest(str(question.group)) in groups)
    }
    return [cluster in touched for cluster in cluster_of]


def count_seen(
    questions: Sequence[Question], origins: Sequence[Origin], by_group: bool = True
) -> int:
    """Count the questions that were fitted or tuned on, and with `by_group` their groups too."""
    if by_group:
        return sum(_seen(questions, origins))
    contents = _fitted_on(origins)
    return sum(_content_digest(question) in contents for question in questions)


def _held_out(
    questions: Sequence[Question], origins: Sequence[Origin], is_whole_set: bool, depth: int
) -> list[Question]:
    """Drop the questions that `_seen` flags, and warn of how many.

    A whole set is expected to hold the fitted questions themselves, so those are not counted.
    """
    kept = [q for q, seen in zip(questions, _seen(questions, origins), strict=True) if not seen]
    n_left_out = len(questions) - len(kept)
    if is_whole_set:
        n_left_out -= count_seen(questions, origins, by_group=False)
    if n_left_out:
        warn(
            f"{n_left_out} test questions were fitted on, themselves or through their group, so "
            "are left out; split=None scores all.",
            depth=depth + 1,
        )
    return kept


def check_overlap(questions: Sequence[Question], origins: Sequence[Origin]) -> Iterator[str]:
    """Yield a warning if the probes were fitted on any of these test questions."""
    if seen := count_seen(questions, origins):
        yield (
            f"The probes were fitted or tuned on {seen} of the {len(questions)} test questions, or "
            "on members of their groups, so a gain may be memory."
        )


def check_option_counts(most: int, origins: Sequence[Origin]) -> Iterator[str]:
    """Yield a warning if questions have `most` options, and the probes were fitted on fewer."""
    trained = min((origin.get("most_options", most) for origin in origins), default=most)
    if most > trained:
        yield (
            f"Some questions have {most} options, but no training question has more than "
            f"{trained}, so the probes have learned nothing about the later ones."
        )


def select_split(
    questions: Iterable[Question], split: str | None, origins: Sequence[Origin], depth: int = 1
) -> list[Question]:
    """Return the questions in `split`, as the probes or edits with these origins see it.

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
        chosen = _held_out(marked or questions, origins, is_whole_set=not marked, depth=depth + 1)
    elif used := _fitted_on(origins, [split]):
        chosen = [question for question in questions if _content_digest(question) in used]
    else:
        chosen = marked
    if not chosen:
        raise KappaLensError(f"No question falls in the {split} split; pass split=None to use all.")
    return chosen


def require_same_stream(origin: Origin, here: Origin, depth: int = 1) -> None:
    """Refuse a model whose residual stream differs from the fitted one, and warn of other weights.

    `here` describes the model in use, and `depth` is as for `warn`.
    """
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
    if _short_model_name(origin) != _short_model_name(here):
        note = f"This was fitted on {origin['model']}, but is applied to {here['model']}."
        warn(note, depth=depth + 1)
    elif _has_other_weights(origin.get("weights"), here.get("weights")):
        warn(
            f"This was fitted on {_with_revision(origin)} with other weights than it has now, such "
            "as another checkpoint's; fit it again, unless you mean to test how it carries over.",
            depth=depth + 1,
        )


def _with_revision(origin: Origin) -> str:
    revision = origin.get("revision")
    return f"{origin['model']} (revision {revision})" if revision else origin["model"]


def _short_model_name(origin: Origin) -> str:
    """Return a model's name without its owner or its folder."""
    return str(origin["model"]).rstrip("/").rpartition("/")[2].casefold()


def _has_other_weights(fitted: Origin | None, here: Origin | None) -> bool:
    """Compare two models' digests of weights, if both have them in the same layout."""
    if not fitted or not here or fitted["layout"] != here["layout"]:
        return False
    fitted_digests, digests = dict(fitted["digests"]), dict(here["digests"])
    for shape in fitted_digests.keys() & digests.keys():
        one, other = set(fitted_digests[shape]), set(digests[shape])
        # A Bridge holds some matrices twice, whole and in parts, so one side may have more.
        if not (one <= other or other <= one):
            return True
    return fitted_digests.get("adapter") != digests.get("adapter")
