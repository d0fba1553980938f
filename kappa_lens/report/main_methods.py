"""Pick the rows of the short table that the terminal and a notebook show."""

import re
from typing import Any

from kappa_lens.edits.baselines import BASELINES


def main_methods(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Keep the model, its probes, the chosen edits, the best baseline and a user's own methods."""
    best_baseline = (results.get("lead") or {}).get("baseline")
    left_out = {"general_probe", *(baseline.name for baseline in BASELINES)} - {best_baseline}
    return [
        method
        for method in results.get("methods") or []
        if method["name"] not in left_out and not re.fullmatch(r"kappa-\d+", method["name"])
    ]
