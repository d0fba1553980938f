"""`kappa-lens generate`."""

import textwrap
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from kappa_lens.cli.flags import SAVED_EDIT, GenerationFlags, ModelFlags, ReadingFlags
from kappa_lens.cli.saved import held_out, load_edit, model_of
from kappa_lens.utils import processes
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.text import printable

if TYPE_CHECKING:
    import pandas as pd

_COLUMN = 38


def generate(
    *,
    kappa: str = SAVED_EDIT,
    ask: Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)] = (),
    data: str | None = None,
    model: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    out: Path | None = None,
    generation: GenerationFlags = GenerationFlags(),
    loading: ModelFlags = ModelFlags(),
    reading: ReadingFlags = ReadingFlags(),
) -> None:
    """Answer freely, without and with a saved edit on every generated token.

    Args:
        kappa: The edit that `kappa-lens run` saved, as a path or as hf://USER/REPO/FILE.
        ask: A question of your own; repeat it for several.
        data: A question set, whose held-out questions are asked without their options, and scored.
        model: By default the one that the edit was fitted on, at the same revision.
        limit: Ask this many of the held-out questions.
        seed: Seeds the sample.
        out: A CSV file for the texts and their scores.
    """
    if bool(ask) == bool(data):
        raise KappaLensError("Give either --ask 'a question' or --data SOURCE.")
    from kappa_lens.analysis.generation import generate as answer
    from kappa_lens.report.files import as_csv
    from kappa_lens.report.folder import check_writable
    from kappa_lens.utils.disk.files import write_file

    judge, edit = generation.load_judge(), load_edit(kappa)
    if out := out and out.expanduser():
        check_writable(out.parent, [out.name])
    questions = held_out(reading.load(data, seed=seed), edit, limit, seed) if data else ask
    model = model or model_of(edit)
    loaded = loading.following(edit.origin, model).load(model)
    frame = answer(
        loaded, edit, questions, split=None, judge=judge, max_new_tokens=generation.max_new_tokens
    )
    if out and processes.rank() == 0:
        write_file(out, as_csv(frame).encode(errors="backslashreplace"))
    print(printable(_side_by_side(frame)))


def _side_by_side(frame: "pd.DataFrame") -> str:
    def line(left: str, right: str) -> str:
        return f"{left:{_COLUMN}} | {right}".rstrip()

    lines = [line("BASE", "EDITED")]
    for row in frame.itertuples():
        lines += ["", textwrap.fill(str(row.question), 2 * _COLUMN + 3)]
        texts = (textwrap.wrap(str(text), _COLUMN) for text in (row.base_text, row.edited_text))
        lines += [line(*pair) for pair in zip_longest(*texts, fillvalue="")]
    lines.append("")
    measures = {
        "broken": "broken {:.0%}",
        "repetition": "repetition {:.2f}",
        "perplexity": "median perplexity {:.1f}",
    }
    if frame["base_score"].notna().any():
        measures = {"score": f"score {{:.1%}}, by {frame['judge'][0]}"} | measures
    for name, style in measures.items():
        values = frame[[f"base_{name}", f"edited_{name}"]].agg(
            "median" if name == "perplexity" else "mean"
        )
        lines.append(line(*map(style.format, values)))
    return "\n".join(lines)
