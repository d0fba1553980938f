"""Split questions into train, validation and test, keeping groups and duplicates together."""

import random
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kappa_lens.data.questions import SPLITS, Question, content_key
from kappa_lens.utils.errors import KappaLensError

SHARES = {"train": 0.5, "validation": 0.2, "test": 0.3}
FEW_TESTED = 100
_FEWEST = {"train": 4, "validation": 2, "test": 2}
_FOLD_SHARES = {"train": 0.75, "validation": 0.25}
_CATEGORY_GROUPS = 10


def with_ids(questions: Iterable[Question]) -> list[Question]:
    """Check a list of questions, and give any that has no id its position as one."""
    questions = list(questions)
    if not questions:
        raise KappaLensError("There are no questions; load some with kl.load_questions.")
    if not all(isinstance(question, Question) for question in questions):
        raise KappaLensError("Expected kl.Question objects; read yours with kl.load_questions.")
    return [q if q.id is not None else replace(q, id=str(i)) for i, q in enumerate(questions)]


def clusters(questions: Sequence[Question]) -> list[int]:
    """Number each question's cluster, which joins duplicates and the members of a group."""
    first: dict[Hashable, int] = {}
    links = [
        (index, first.setdefault(key, index))
        for index, question in enumerate(questions)
        for key in (content_key(question), question.group)
        if key is not None
    ]
    sources, targets = np.array(links).T
    shape = (len(questions), len(questions))
    graph = coo_array((np.ones(len(links)), (sources, targets)), shape=shape)
    _, cluster_of = connected_components(graph, directed=False)
    return cluster_of.tolist()


def assign_clusters(
    cluster_of: Sequence[Hashable], shares: dict[str, float], seed: int
) -> list[str]:
    """Assign the clusters, in random order, each to the part that is furthest below its share."""
    sizes = Counter(cluster_of)
    order = random.Random(int(seed)).sample(list(sizes), len(sizes))
    held = dict.fromkeys(shares, 0)
    part_of = {}
    for cluster in order:
        part = min(shares, key=lambda name: held[name] / shares[name])
        part_of[cluster] = part
        held[part] += sizes[cluster]
    return [part_of[cluster] for cluster in cluster_of]


def assign_splits(questions: Iterable[Question], seed: int) -> list[Question]:
    """Keep the source's splits, and make those that it lacks.

    Questions without a split join their group's, or else are dealt out. A missing split is cut
    from the training questions; a source without any gives its largest split to be cut.
    """
    questions = with_ids(questions)
    cluster_of = clusters(questions)
    given = {
        cluster: question.split
        for cluster, question in zip(cluster_of, questions, strict=True)
        if question.split
    }
    splits = [
        question.split or given.get(cluster)
        for cluster, question in zip(cluster_of, questions, strict=True)
    ]
    source, targets = _split_to_cut(Counter(splits))
    if targets:
        indices = [index for index, split in enumerate(splits) if split == source]
        shares = {name: SHARES[name] for name in SPLITS if name in targets}
        dealt = assign_clusters([cluster_of[index] for index in indices], shares, seed)
        for index, split in zip(indices, dealt, strict=True):
            splits[index] = split
    return [replace(q, split=split) for q, split in zip(questions, splits, strict=True)]


def _split_to_cut(counts: Counter[str | None]) -> tuple[str | None, set[str]]:
    """Return the split to divide, which is None for unassigned questions, and what it becomes."""
    missing = {name for name in SPLITS if name not in counts}
    if None in counts:
        return None, missing | {"train"}
    if not missing:
        return None, set()
    source = "train" if "train" in counts else str(counts.most_common(1)[0][0])
    return source, missing | {source}


def cross_validation(questions: Sequence[Question], folds: int, seed: int) -> list[list[str]]:
    """Return every question's split in each fold.

    Each question is tested once. In each fold, a quarter of the others are for validation.
    """
    cluster_of = clusters(questions)
    if not 2 <= folds <= len(set(cluster_of)):
        raise KappaLensError(
            f"Cannot make {folds} folds from {len(set(cluster_of))} independent questions or "
            "groups; use at least 2 folds, and no more than that."
        )
    fold_of = assign_clusters(cluster_of, {str(fold): 1.0 for fold in range(folds)}, seed)
    splits_by_fold = []
    for fold in range(folds):
        splits = ["test"] * len(questions)
        others = [index for index, name in enumerate(fold_of) if name != str(fold)]
        dealt = assign_clusters([cluster_of[index] for index in others], _FOLD_SHARES, seed + fold)
        for index, split in zip(others, dealt, strict=True):
            splits[index] = split
        splits_by_fold.append(splits)
    return splits_by_fold


def resplit(questions: Sequence[Question], splits: Sequence[str], seed: int) -> list[str]:
    """Draw new splits of about the sizes of `splits`, whatever the source says."""
    return assign_clusters(clusters(questions), {name: splits.count(name) for name in SPLITS}, seed)


def category_groups(questions: Sequence[Question]) -> list[int]:
    """Number each question's fold of categories, of which there are at most ten."""
    categories = sorted({str(question.category) for question in questions})
    group_of = {name: place % _CATEGORY_GROUPS for place, name in enumerate(categories)}
    return [group_of[str(question.category)] for question in questions]


def _too_few(counts: Counter[str | None]) -> bool:
    return any(counts[name] < fewest for name, fewest in _FEWEST.items())


def require_enough(splits: Sequence[str | None]) -> None:
    """Raise an error if any split has too few questions for a study."""
    counts = Counter(splits)
    if _too_few(counts):
        have = " / ".join(str(counts[name]) for name in SPLITS)
        need = " / ".join(str(_FEWEST[name]) for name in SPLITS)
        raise KappaLensError(
            f"Too few questions: train / validation / test have {have}, and need at least {need}; "
            "add questions or groups, or raise the limit (a few hundred give usable intervals)."
        )


def describe_plan(questions: Sequence[Question]) -> str:
    """Say what a study without folds does with questions that have their splits."""
    counts = Counter(question.split for question in questions)
    if _too_few(counts):
        return "needs more questions; a few hundred give usable intervals"
    train, validation, test = (counts[name] for name in SPLITS)
    advice = "; --folds 5 (folds=5) tests them all" if test < FEW_TESTED else ""
    return f"fits on {train:,} questions, tunes on {validation:,} and tests {test:,}{advice}"


def without_leaks(questions: Sequence[Question]) -> tuple[list[Question], list[str]]:
    """Drop questions that have a duplicate or a member of their group in an earlier split.

    Only a source's own splits can have any. It also returns a warning that says how many.
    """
    cluster_of = clusters(questions)
    ranks = [SPLITS.index(str(question.split)) for question in questions]
    earliest: dict[int, int] = {}
    for cluster, rank in zip(cluster_of, ranks, strict=True):
        earliest[cluster] = min(rank, earliest.get(cluster, rank))
    rows = zip(questions, cluster_of, ranks, strict=True)
    kept = [question for question, cluster, rank in rows if rank == earliest[cluster]]
    if len(kept) == len(questions):
        return kept, []
    before = Counter(question.split for question in questions)
    after = Counter(question.split for question in kept)
    lost = " and ".join(f"{count} {split}" for split, count in (before - after).items())
    note = (
        f"{lost} questions have a duplicate or a member of their group in an earlier split, so "
        "are left out; --folds (folds=) makes new splits that use them all."
    )
    if _too_few(after) and not _too_few(before):
        raise KappaLensError(f"Too few questions remain: {note}")
    return kept, [note]
