"""Print one column of the extensions' results table.

python benchmarks/extensions.py study HuggingFaceTB/SmolLM2-135M-Instruct demo
python benchmarks/extensions.py reasoning HuggingFaceTB/SmolLM2-135M-Instruct demo --limit 120
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import cyclopts
import pandas as pd

import kappa_lens as kl
from kappa_lens.maths.intervals import paired_interval
from kappa_lens.report.formats import points

app = cyclopts.App()


def show(name: str, value: str) -> None:
    print(f"| {name} | {value} |")


def interval(row: Mapping[str, Any], name: str = "gain") -> str:
    return f"[{points(row[f'{name}_low'])}, {points(row[f'{name}_high'])}]"


def from_knowledge_layer(count: int, recipe: str, training: kl.Training) -> list[kl.Kappa]:
    """With the same probes and strength, the recipes differ only in where they read."""
    first = min(training.probes.best_layer, training.train.n_layers - count)
    probes = replace(training.probes, recipe=recipe)
    return [kl.fit_kappa(probes, layers=range(first, first + count), alpha=3)]


@app.command
def study(model: str, data: str, *, limit: int | None = None) -> None:
    """Many layers, no labels, the MLP and doubt, from one study."""
    readings = {
        "one layer": partial(from_knowledge_layer, 1, "default"),
        "six layers, read anew": partial(from_knowledge_layer, 6, "paper"),
        "six layers, read once": partial(from_knowledge_layer, 6, "default"),
    }
    found = kl.run_study(
        kl.load_model(model),
        kl.load_questions(data, limit=limit),
        label_free=True,
        mlp=True,
        baselines=["cyclic", "pride"],
        methods=readings,
    ).results
    show("Questions", " / ".join(map(str, found["questions"].values())))
    for row in found["methods"]:
        show(row["name"], f"{100 * row['accuracy']:.1f} {interval(row)}")
        if row["edit_norm"]:
            show(f"{row['name']}: norm", f"{row['edit_norm']:.2f}")
    for row in found["comparisons"]:
        show(f"{row['name']} minus {row['over']}", f"{points(row['gain'])} {interval(row)}")
    for name, accuracy in found["controls"].items():
        show(name, f"{100 * accuracy:.1f}")
    doubt = found["doubt"]
    half = next(row for row in doubt["coverage"] if row["coverage"] == 0.5)
    for signal in ("doubt", "uncertainty"):
        middle, low, high = (doubt[f"{signal}_auroc{end}"] for end in ("", "_low", "_high"))
        show(f"AUROC of {signal}", f"{middle:.2f} [{low:.2f}, {high:.2f}]")
        show(f"Accuracy on half, by {signal}", f"{100 * half[f'{signal}_accuracy']:.1f}")


@app.command
def reasoning(model: str, data: str, *, limit: int | None = None, tokens: int = 32) -> None:
    """The gap on the same test prompts, without and with a chain of thought."""
    loaded, questions, gaps = kl.load_model(model), kl.load_questions(data, limit=limit), []
    for name, length in (("at once", 0), ("after reasoning", tokens)):
        prompt_format = kl.PromptFormat(reasoning=length)
        found = kl.run_study(
            loaded, questions, prompt_format=prompt_format, baselines=(), controls=False
        )
        for row in found.results["methods"][:3]:
            show(f"{row['name']}, {name}", f"{100 * row['accuracy']:.1f} {interval(row)}")
        right = found.predictions.eq(found.predictions["answer"], axis=0).astype(int)
        gaps.append(right["knowledge_probe"] - right["base"])
    # Halved to lie in [−1, 1], as the interval expects.
    halved = paired_interval((gaps[1] - gaps[0]) / 2, found.activations.split("test").clusters)
    change = (2 * pd.Series(halved.columns())).to_dict()
    show("Change in the gap", f"{points(change['gain'])} {interval(change)}")
    show("Questions", " / ".join(map(str, found.results["questions"].values())))
    print(found.results["prompt"])


if __name__ == "__main__":
    app()
