"""Choose the answer column and its notation from all rows, and refuse where they are in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kappa_lens.data.loaders.rows.notations import NOTATIONS, Answer, names_an_option
from kappa_lens.data.loaders.table import Overrides, Table
from kappa_lens.data.loaders.text.cells import is_blank, most
from kappa_lens.data.loaders.text.labels import Options
from kappa_lens.utils.errors import KappaLensError


@dataclass(frozen=True)
class AnswerKey:
    """Each row's right option by one column in one notation, or None where it matches none."""

    column: str
    notation: str
    indices: list[int | None]

    @property
    def description(self) -> str:
        return NOTATIONS[self.notation].description

    @cached_property
    def n_matched(self) -> int:
        return len(self.indices) - self.indices.count(None)

    def first_conflict(self, other: "AnswerKey") -> int | None:
        """Return the first row that both keys match to different options."""
        for row, (ours, theirs) in enumerate(zip(self.indices, other.indices, strict=True)):
            if ours is not None and theirs is not None and ours != theirs:
                return row
        return None

    def agrees_with(self, other: "AnswerKey") -> bool:
        return self.first_conflict(other) is None

    def rows_missed_by(self, other: "AnswerKey") -> list[int]:
        """List the rows that this key matches and the other does not."""
        pairs = enumerate(zip(self.indices, other.indices, strict=True))
        return [row for row, (ours, theirs) in pairs if ours is not None and theirs is None]


@dataclass
class AnswerColumns:
    """Every column of one table that may hold the answers, beside each row's options."""

    table: Table
    row_numbers: list[int]
    options: list[Options]
    values: dict[str, list[Any]]

    def possible_keys(self, overrides: Overrides) -> list[AnswerKey]:
        """List the keys that nothing rules out, best first. If there are several, they differ."""
        by_column = [self._keys_for_column(column, overrides) for column in self.values]
        by_column.sort(key=lambda keys: -keys[0].n_matched)
        # A column that mostly names no option is something else, such as a worked solution.
        usable = [keys for keys in by_column if 2 * keys[0].n_matched > len(self.options)]
        best, *others = usable or by_column[:1]
        agreed = [key for key in best if all(any(map(key.agrees_with, keys)) for keys in others)]
        if not agreed:
            raise self._disagreement_error(best[0], [keys[0] for keys in others])
        return agreed

    def names_options(self, column: str) -> bool:
        """Return whether most of a column's cells can be read as one of their row's options."""
        return most(
            names_an_option(value, options)
            for value, options in zip(self.values[column], self.options, strict=True)
            if not is_blank(value)
        )

    def _keys_for_column(self, column: str, overrides: Overrides) -> list[AnswerKey]:
        """List the key that matches most rows, and then its rivals that cannot be ruled out."""
        answers = [Answer.parse(value) for value in self.values[column]]
        keys = {
            name: AnswerKey(column, name, list(map(notation.match, answers, self.options)))
            for name, notation in NOTATIONS.items()
            if overrides.answers_are in (None, name) or name == "flags"
        }
        best = max(keys.values(), key=lambda key: key.n_matched)
        rivals = [key for key in keys.values() if not best.agrees_with(key)]
        if best.notation == "letter":  # Labels that the source itself gives outrank counting.
            rivals = [key for key in rivals if key.notation == "text" or key.rows_missed_by(best)]
        rivals = [key for key in rivals if not self._rules_out(best, key, overrides.skip_invalid)]
        if best.notation in ("from-0", "from-1") and not overrides.answers_are:
            n_numbers = sum(answer.number is not None for answer in answers)
            if 2 * best.n_matched < n_numbers:  # Prices, say, a few of which happen to be small.
                return [keys["text"]]
        return [best, *rivals]

    def _rules_out(self, best: AnswerKey, rival: AnswerKey, skip_invalid: bool) -> bool:
        """Return whether enough rows speak against a rival key, and warn if only few do."""
        against_rival = best.rows_missed_by(rival)
        against_best = rival.rows_missed_by(best)
        if len(against_rival) < max(1, 3 * len(against_best)):
            return False
        # Many rows that fit only the rival suggest two files joined. Skipping them would hide
        # that the rest of the second file is misread.
        if skip_invalid and len(against_best) > max(2, len(self.options) / 50):
            return False
        expected_by_chance = sum(1 / len(options.texts) for options in self.options)
        if 5 * len(against_rival) < expected_by_chance:
            self.table.warnings.append(
                f"{self.table.name}: {best.column!r} was read as {best.description}, but only "
                f"{self._list_rows(against_rival)} speaks against {rival.description}; "
                "confirm with --answers-are."
            )
        return True

    def _disagreement_error(self, key: AnswerKey, others: list[AnswerKey]) -> KappaLensError:
        other = next(other for other in others if not key.agrees_with(other))
        row = key.first_conflict(other)
        assert row is not None
        return KappaLensError(
            f"{self.table.name}, row {self.row_numbers[row]}: {key.column!r} and {other.column!r} "
            "give different answers; choose one with --column answer=NAME."
        )

    def ambiguity_error(self, keys: list[AnswerKey]) -> KappaLensError:
        first, second = keys[:2]
        misfits = []
        for key, other in ((first, second), (second, first)):
            if rows := other.rows_missed_by(key):
                misfits.append(f"{key.notation} does not fit {self._list_rows(rows)}")
        meanings = " or ".join(key.description for key in keys)
        if misfits:
            meanings += f" ({'; '.join(misfits)})"
        flags = " or ".join(f"--answers-are {key.notation}" for key in keys)
        return KappaLensError(
            f"{self.table.name}: the answers in {first.column!r} are ambiguous: they could be "
            f"{meanings}. Give {flags}."
        )

    def _list_rows(self, rows: list[int]) -> str:
        listed = ", ".join(f"row {self.row_numbers[row]}" for row in rows[:5])
        return listed + (f" and {len(rows) - 5} more" if len(rows) > 5 else "")


def choose_answer_keys(tables: Sequence[AnswerColumns], overrides: Overrides) -> list[AnswerKey]:
    """Choose each table's key. A split too small to settle the matter follows the other splits."""
    possible = [answers.possible_keys(overrides) for answers in tables]
    settled_in = {
        keys[0].notation: answers.table.name
        for answers, keys in zip(tables, possible, strict=True)
        if len(keys) == 1 and keys[0].n_matched
    }
    if "from-0" in settled_in and "from-1" in settled_in:
        raise KappaLensError(
            f"The answers count from 0 in {settled_in['from-0']} but from 1 in "
            f"{settled_in['from-1']}; make them agree, or give --answers-are."
        )
    chosen = []
    for answers, keys in zip(tables, possible, strict=True):
        remaining = keys
        if len(keys) > 1:
            best = [key for key in keys if key.n_matched == keys[0].n_matched]
            remaining = [key for key in best if key.notation in settled_in]
        if len(remaining) != 1:
            raise answers.ambiguity_error(keys)
        chosen.append(remaining[0])
    return chosen
