"""Draw a seeded sample of questions."""

import random
from collections import defaultdict
from collections.abc import Sequence

from kappa_lens.data.questions import Question


def sample_questions(questions: Sequence[Question], limit: int, seed: int) -> list[Question]:
    """Sample `limit` questions, keeping each split's share and the source's order."""
    if limit >= len(questions):
        return list(questions)
    rows: dict[str | None, list[int]] = defaultdict(list)
    for row, question in enumerate(questions):
        rows[question.split].append(row)

    shares = {split: limit * len(members) / len(questions) for split, members in rows.items()}
    counts = {split: int(share) for split, share in shares.items()}
    # What rounding left over goes to empty splits first, then to the largest remainders.
    neediest = sorted(rows, key=lambda split: (counts[split] > 0, counts[split] - shares[split]))
    for split in neediest[: limit - sum(counts.values())]:
        counts[split] += 1

    rng = random.Random(int(seed))
    chosen = [row for split in rows for row in rng.sample(rows[split], counts[split])]
    return [questions[row] for row in sorted(chosen)]
