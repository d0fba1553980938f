"""A finished study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from kappa_lens.edits.base import Edit
from kappa_lens.edits.kappa import Kappa, kappa_bytes
from kappa_lens.edits.portable import PortableKappa, portable_bytes
from kappa_lens.probing.activations import Activations
from kappa_lens.probing.probes import Probes
from kappa_lens.report.files import as_csv, as_json
from kappa_lens.report.folder import write_files
from kappa_lens.report.latex import render_latex
from kappa_lens.report.page import render_page, render_summary
from kappa_lens.report.saved_edits import FILES, choose_edit, own_edit
from kappa_lens.report.terminal import render_text
from kappa_lens.study.catalogue import captions
from kappa_lens.study.methods import PORTABLE_KAPPA
from kappa_lens.study.saving import archive
from kappa_lens.utils.disk.schema import Schema
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import say

RESULTS_FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """What `run_study` found.

    With folds, the tables cover all of them, while `probes`, `edits`, `coordinates` and the
    activations' splits are the first's.

    Attributes:
        results: The content of results.json.
        predictions: One row a test prompt: each method's choice and `<method>_probabilities`, in
            the question's own order, then the source's other columns (`source_<name>` where a
            name is taken).
        coordinates: Both probes' logit for the right option, before and after `kappa`. Where that
            is empty, there is no "after".
        doubt: What `measure_doubt` gives.
        probes: Both probes at every layer.
        edits: Each editing method's chosen edit, by name: "kappa", "kappa-portable" and so on.
        activations: Those of every split.
        general: The portable edit that was fitted on the general set alone, if any. Its reader is
            the method `general_probe`.
        later_folds: For each fold after the first, its probes and the numbers of its test rows.
    """

    results: dict[str, Any]
    predictions: pd.DataFrame
    coordinates: pd.DataFrame
    doubt: pd.DataFrame
    probes: Probes
    edits: Mapping[str, Edit]
    activations: Activations
    general: PortableKappa | None = None
    later_folds: Sequence[tuple[Probes, Sequence[int]]] = ()

    @property
    def edit(self) -> Kappa | PortableKappa:
        """The one to use: portable KAPPA where it helped on validation, and otherwise `kappa`.

        In a label-free study it is always `kappa`, which never saw the answer key.
        """
        not_empty = [name for name, edit in self.edits.items() if edit.layers]
        edit = self.edits[choose_edit(own_edit(self.results), not_empty)]
        assert isinstance(edit, Kappa | PortableKappa)
        return edit

    @property
    def _portable(self) -> PortableKappa | None:
        portable = self.edits.get(PORTABLE_KAPPA.name)
        return portable if isinstance(portable, PortableKappa) else None

    @property
    def kappa(self) -> Kappa:
        """The paper's edit, as validation chose it. It is empty if none helped.

        In a label-free study it is `kappa-label-free`, which never saw the answer key.
        """
        kappa = self.edits[own_edit(self.results)]
        assert isinstance(kappa, Kappa)
        return kappa

    @property
    def layers(self) -> pd.DataFrame:
        """The gap and the geometry on the test split, one row a layer."""
        return pd.DataFrame(self.results["layers"])

    @property
    def methods(self) -> pd.DataFrame:
        """Each method's test accuracy, gain with its interval, and side effects."""
        return pd.DataFrame(self.results["methods"])

    @property
    def sweep(self) -> pd.DataFrame:
        """Every setting that was tried, on validation. `chosen_overall` marks `kappa`'s."""
        return pd.DataFrame(self.results["sweep"])

    @property
    def controls(self) -> dict[str, float]:
        """Each control's test accuracy."""
        return self.results["controls"]

    @property
    def warnings(self) -> list[str]:
        """What weakens the finding."""
        return self.results["warnings"]

    def by_fold(self) -> list[tuple[Probes, Activations]]:
        """List each fold's probes with its test activations. A study without `folds` has one."""
        if self.results["folds"] and not self.later_folds:
            raise KappaLensError(
                "This study was saved by a release that kept only its first fold's probes; run it "
                "again, or pass study.probes and study.activations to use that fold alone."
            )
        later = [(probes, self.activations.select(rows)) for probes, rows in self.later_folds]
        return [(self.probes, self.activations.split("test")), *later]

    def to_frame(self) -> pd.DataFrame:
        """Return `methods`."""
        return self.methods

    def to_latex(
        self,
        *,
        methods: Sequence[str] | None = None,
        caption: str | None = None,
        label: str | None = None,
    ) -> str:
        """Write the methods and the main controls as a table, which needs the booktabs package.

        `methods` picks and orders the rows, and leaves the controls out. `caption` is your own
        LaTeX, in place of a description of the study.
        """
        return render_latex(self.results, captions(), methods, caption, label)

    def __repr__(self) -> str:
        return render_text(self.results, captions())

    def _repr_html_(self) -> str:
        return render_summary(self.results, captions())

    def write_report(self, folder: str | Path) -> None:
        """Write report.html, results.json, predictions.csv, doubt.csv and both edits' files.

        Another run's files in the folder move to `earlier/`. Any other file there is left alone.
        """
        choices = self.predictions[["id", "rotation", "text", "answer", *self.methods["name"]]]
        contents: dict[str, str | bytes] = {
            "report.html": render_page(self.results, captions(), self.coordinates, self.doubt),
            "results.json": as_json(self.results),
            "predictions.csv": as_csv(choices),
            "doubt.csv": as_csv(self.doubt),
            FILES[own_edit(self.results)]: kappa_bytes(self.kappa),
        }
        if self._portable:
            contents[FILES[PORTABLE_KAPPA.name]] = portable_bytes(self._portable)
        if kept := write_files(Path(folder).expanduser(), contents):
            say(f"The earlier results are kept in {kept}.")

    def save(self, path: str | Path) -> None:
        """Write one safetensors file with everything, the activations included."""
        archive.save(path, _SCHEMA.record(self))

    @classmethod
    def load(cls, path: str | Path) -> "Study":
        """Open what `save` wrote, in this or any earlier release."""
        return _SCHEMA.build(archive.load(path))


_SCHEMA = Schema(
    "study",
    Study,
    "results predictions coordinates doubt probes edits activations general later_folds",
)
