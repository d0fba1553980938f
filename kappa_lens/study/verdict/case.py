"""What a study's verdicts are about."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kappa_lens.probing.kinds import OptionProbe, Probe
from kappa_lens.report.saved_edits import choose_edit
from kappa_lens.study.methods import PORTABLE_KAPPA


@dataclass(frozen=True)
class Case:
    """The probe and the edits that are judged.

    Attributes:
        probe: The probe whose gap the verdicts are about.
        edit: The method behind `study.kappa`.
        edited: The methods that make an edit in some fold.
        rivals: The baselines and the user's methods that have a score.
        layer: The probe's, or None where folds have chosen their own.
        n_folds: 1 for a study without folds.
        empty_in_first_fold: Those of `edited` whose saved edit is empty all the same.
        skipped: The controls that the user left out.
        is_pending: Whether the controls are still to be run.
    """

    probe: type[Probe]
    edit: str
    edited: Collection[str]
    rivals: Sequence[str] = ()
    layer: int | None = None
    n_folds: int = 1
    empty_in_first_fold: Collection[str] = ()
    skipped: Collection[str] = ()
    is_pending: bool = False

    @property
    def judged_edit(self) -> str:
        """The edit that passes the probe's answer on."""
        return PORTABLE_KAPPA.name if self.probe is OptionProbe else self.edit

    @property
    def saved(self) -> list[str]:
        """The methods behind the study's files, where those are not empty."""
        return [
            name
            for name in (self.edit, PORTABLE_KAPPA.name)
            if name in self.edited and name not in self.empty_in_first_fold
        ]

    @property
    def edit_to_use(self) -> str:
        """The method behind `study.edit`."""
        return choose_edit(self.edit, self.saved)
