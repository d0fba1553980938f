"""Run the studies of docs/results.md, and print its table and that of docs/reproduction.md.

    python benchmarks/results.py                      # all of them, which takes hours
    python benchmarks/results.py olmo-commonsenseqa   # one column

A study whose NAME.json is under `--out` is not run again.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import cyclopts
import everyday
import no_key

import kappa_lens as kl
from kappa_lens.report.formats import UNKNOWN, number, points
from kappa_lens.report.saved_edits import edit_to_use


class Study(NamedTuple):
    model: str
    data: str
    dtype: str = "bfloat16"
    limit: int | None = None


SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
STUDIES = {
    "smollm2-arc-easy": Study(SMOLLM2, "arc-easy"),
    "smollm2-commonsenseqa": Study(SMOLLM2, "commonsenseqa", dtype="float32"),
    "smollm2-balanced-copa": Study(SMOLLM2, "balanced-copa", dtype="float32"),
    "olmo-commonsenseqa": Study("allenai/OLMo-2-0425-1B-Instruct", "commonsenseqa"),
    "smollm3-truthfulqa": Study("HuggingFaceTB/SmolLM3-3B", "truthfulqa", limit=500),
    "demo": Study("HuggingFaceTB/SmolLM2-135M-Instruct", "demo", dtype="float32"),
}
METHODS = {
    "knowledge_probe": "Knowledge probe",
    "kappa": "KAPPA",
    "option_probe": "Option probe",
    "kappa-portable": "Portable KAPPA",
    "no-key": "Portable KAPPA with no key",
    "cyclic": "`cyclic`",
}
CONTROLS = {
    "Cloze": ("cloze",),
    "Cloze, with another question swapped in": ("cloze_swapped",),
    "Both probes without the question": ("choices_only", "choices_only_option"),
    "Both probes on an untrained model": ("untrained_model", "untrained_model_option"),
    "Both probes on shuffled answers": ("shuffled_label", "shuffled_label_option"),
    "The options' words alone": ("bag_of_words",),
    "The longest option": ("longest_option",),
    "Model plus shortcut": ("model_plus_shortcut",),
    "Random edit": ("random_edit",),
}
EDITS = ("kappa", "kappa-portable")
# A study's own questions name its probe and its edit, so they differ between the columns.
VERDICTS = {
    "gap": "Is there a gap?",
    "needs_question": "Does it need the question?",
    "closed": "Does the edit close it?",
    "beats_baselines": "Does the edit beat the cheaper fixes?",
    "harm": "Does the edit to use harm anything else?",
    "knew": "Did the model know?",
}

Results = Mapping[str, Any]
Cells = Iterator[tuple[str, str]]  # each row's name, and its cell


def percents(*shares: float | None) -> str:
    return "/".join(UNKNOWN if share is None else f"{100 * share:.1f}" for share in shares)


def with_interval(method: Mapping[str, Any]) -> str:
    low, high = points(method["gain_low"]), points(method["gain_high"])
    return f"{percents(method['accuracy'])} [{low}, {high}]"


def findings(results: Results) -> Cells:
    for table in (accuracies, controls, harm, verdicts):
        yield from table(results)


def accuracies(results: Results) -> Cells:
    methods = {method["name"]: method for method in results["methods"]}
    yield "Train/validation/test", "/".join(map(str, results["questions"].values()))
    yield "Model", percents(methods["base"]["accuracy"])
    for name, label in METHODS.items():
        declined = name in (*EDITS, "no-key") and not methods[name]["settings"]
        yield label, "no edit" if declined else with_interval(methods[name])
    baseline = results["lead"]["baseline"]
    yield "Best baseline", f"{percents(methods[baseline]['accuracy'])} `{baseline}`"


def controls(results: Results) -> Cells:
    for label, names in CONTROLS.items():
        yield label, percents(*(results["controls"].get(f"{name}_accuracy") for name in names))


def harm(results: Results) -> Cells:
    """A study has no rows for an edit that it did not make."""

    def values(table: str, column: str, name: str) -> list[float]:
        return [row[column] for row in results[table] if row["name"] == name]

    by_format = (values("formats", "next_token_accuracy", name) for name in ("base", *EDITS))
    means = (fmean(shares) if shares else None for shares in by_format)
    yield "Other formats: model/KAPPA/portable", percents(*means)

    by_text = (values("texts", "kl", name) for name in EDITS)
    worst = (number(max(kls, default=None)) for kls in by_text)
    yield "Worst KL on other text: KAPPA/portable", "/".join(worst)

    for check in dict.fromkeys(row["check"] for row in results["harm"]):
        rows = [row for row in results["harm"] if row["check"] == check]
        scores = {row["name"]: row["score"] for row in rows}
        cell = percents(rows[0]["base_score"], *map(scores.get, EDITS))
        yield f"{check.capitalize()}: model/KAPPA/portable", cell


def verdicts(results: Results) -> Cells:
    yield "Probe judged", METHODS[results["verdict"]["probe"]]
    yield "Edit judged", METHODS.get(results["verdict"]["edit"], "none")
    yield "Edit to use", METHODS.get(edit_to_use(results), "none")
    for answer in results["verdict"]["answers"]:
        yield VERDICTS[answer["key"]], answer["answer"]
    parts = (results["knew"][part] for part in ("said", "activations_only", "taught"))
    yield "The gap: said/activations only/taught", percents(*parts)


def claims(results: Results) -> Cells:
    methods = {method["name"]: method for method in results["methods"]}

    def each(measure: str, *names: str) -> str:
        return percents(*(methods[name][measure] for name in names))

    yield "Model/probe/KAPPA", each("accuracy", "base", "knowledge_probe", "kappa")
    yield "AGR: model/KAPPA", each("agr", "base", "kappa")
    yield "CAA/DoLa", each("accuracy", "caa", "dola")
    yield "Six/three/one edited layers", each("accuracy", "kappa-6", "kappa-3", "kappa-1")

    deep = results["layers"][2 * len(results["layers"]) // 3 :]
    yield "Angle between the probes", f"{fmean(row['mean_angle'] for row in deep):.1f}°"
    yield "Their CKA", f"{fmean(row['cka'] for row in deep):.2f}"
    to_logits = fmean(row["prediction_unembedding_angle"] for row in deep)
    yield "Prediction probe's angle to the logit space", f"{to_logits:.1f}°"


def print_table(studies: Mapping[str, Results], cells: Callable[[Results], Cells]) -> None:
    columns = [dict(cells(results)) for results in studies.values()]
    print(f"| | {' | '.join(studies)} |\n|---|{'---|' * len(studies)}")
    for label in max(columns, key=len):
        print(f"| {label} | {' | '.join(column.get(label, UNKNOWN) for column in columns)} |")
    print()


def results_of(name: str, out: Path, dtype: str | None, copies: Path | None) -> Results:
    """Run a study unless it has been run, and add the edit with no key to its methods."""
    model, data, published_dtype, limit = STUDIES[name]
    dtype = dtype or published_dtype
    whole = out / f"{name}.json"
    if whole.exists():
        return json.loads(whole.read_bytes())

    if data in everyday.SOURCES:
        sample = out / f"{name}-questions" / f"{data}.jsonl"
        everyday.write_sample(everyday.load(data, copies), sample)
        data = str(sample)
    flags = ["--model", model, "--dtype", dtype, "--data", data, "--out", str(out / name)]
    if limit:
        flags += ["--limit", str(limit)]
    subprocess.run([sys.executable, "-m", "kappa_lens", "run", *flags], check=True)

    results = json.loads((out / name / "results.json").read_bytes())
    row = no_key.score(kl.load_model(model, dtype=dtype), kl.load_questions(data, limit=limit))
    results["methods"].append(row)
    whole.write_text(json.dumps(results))
    return results


def main(
    *names: str,
    out: Path = Path("kappa-results"),
    dtype: str | None = None,
    copies: Path | None = None,
) -> None:
    """Print the tables in Markdown.

    Args:
        names: The studies, by default all.
        out: Where each study's folder goes.
        dtype: The models' precision, in place of the published one. bfloat16 is very slow on
            processors that do not have it built in.
        copies: A folder that has the everyday sets as NAME.jsonl, to use in place of the hub.
    """
    studies = {name: results_of(name, out, dtype, copies) for name in names or STUDIES}
    print_table(studies, findings)
    print_table(studies, claims)


if __name__ == "__main__":
    cyclopts.run(main)
