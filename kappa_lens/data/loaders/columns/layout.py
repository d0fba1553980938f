"""The result of this stage: the columns that play each role in one table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from kappa_lens.data.loaders.table import ROLES

_ALL_ROLES = (*ROLES, "after_question", "labels", "flags")


@dataclass
class Layout:
    """The names of a table's columns, by role.

    The options are in `options`, or are the `answer` and the `wrong` ones, or are the
    `fixed_options`. With none of these, they are inside the question's text.
    """

    question: list[str] = field(default_factory=list)
    context: list[str] = field(default_factory=list)  # Text that goes before the question.
    after_question: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # A list that runs parallel to the options.
    flags: list[str] = field(default_factory=list)  # For each option, whether it is right.
    answer: list[str] = field(default_factory=list)  # The candidates, likeliest first.
    id: list[str] = field(default_factory=list)
    group: list[str] = field(default_factory=list)
    split: list[str] = field(default_factory=list)
    category: list[str] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    fixed_options: Sequence[str] = ()  # Texts that every question has, such as True and False.

    def columns(self, role: str) -> list[str]:
        return getattr(self, role)

    def used_columns(self, except_roles: Collection[str] = ()) -> set[str]:
        roles = [role for role in _ALL_ROLES if role not in except_roles]
        return {name for role in roles for name in self.columns(role)}

    @property
    def option_columns(self) -> list[str]:
        return self.options or self.wrong
