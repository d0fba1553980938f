"""Tell from a study's results which edits it made, which it saved, and which one to use."""

from collections.abc import Collection, Mapping
from typing import Any

Results = Mapping[str, Any]

KAPPA, LABEL_FREE, PORTABLE = "kappa", "kappa-label-free", "kappa-portable"
FILES = {
    KAPPA: "kappa.safetensors",
    LABEL_FREE: "kappa.safetensors",
    PORTABLE: "kappa-portable.safetensors",
}


def choose_edit(own: str, not_empty: Collection[str]) -> str:
    """Name the method behind `study.edit`, where `own` is the one behind `study.kappa`.

    A label-free study keeps its own, since the portable edit has seen the answer key.
    """
    return PORTABLE if own == KAPPA and PORTABLE in not_empty else own


def own_edit(results: Results) -> str:
    """Name the method behind `study.kappa`."""
    return LABEL_FREE if results.get("label_free") else KAPPA


def saved_edits(results: Results) -> list[str]:
    """Name the methods that have a file, even an empty one."""
    return [name for name in (own_edit(results), PORTABLE) if name in methods_by_name(results)]


def edit_to_use(results: Results) -> str | None:
    """Name the method behind `study.edit`, or give None if that edit is empty."""
    not_empty = set(saved_edits(results)) - empty_edits(results)
    name = choose_edit(own_edit(results), not_empty)
    return name if name in not_empty else None


def empty_edits(results: Results) -> set[str]:
    """Name the edits that are empty in the first fold, whose edits are saved and checked."""
    methods = methods_by_name(results)
    return {name for name in FILES if name in methods and not methods[name].get("settings")}


def unmade_edits(results: Results) -> set[str]:
    """Name the edits that are known to be empty in every fold."""
    if not results.get("folds"):
        return empty_edits(results)
    methods = methods_by_name(results)
    by_fold = {name: methods[name].get("fold_settings") for name in empty_edits(results)}
    return {name for name, settings in by_fold.items() if settings and not any(settings)}


def without_unmade_edits(results: Results) -> dict[str, Any]:
    """Drop what was measured of an empty edit, since those numbers are the unedited model's."""
    unmade, empty = unmade_edits(results), empty_edits(results)
    kept = dict(results)
    kept["comparisons"] = [
        row for row in results.get("comparisons") or [] if not {row["name"], row["over"]} & unmade
    ]
    for table in ("harm", "formats", "texts", "loreft"):
        rows = [row for row in results.get(table) or [] if row["name"] not in empty]
        kept[table] = rows if any(row["name"] != "base" for row in rows) else []
    if own_edit(results) in unmade:
        kept["lead"] = None
    if KAPPA in unmade:  # the random edit has KAPPA's size
        kept["controls"] = (results.get("controls") or {}) | {"random_edit_accuracy": None}
    return kept


def methods_by_name(results: Results) -> dict[str, Any]:
    return {method["name"]: method for method in results.get("methods") or []}
