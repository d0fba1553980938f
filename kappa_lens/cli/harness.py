"""`kappa-lens harness`."""

from kappa_lens.cli.flags import SAVED_EDIT, ModelFlags, ReadingFlags
from kappa_lens.cli.saved import held_out, load_edit, model_of
from kappa_lens.utils.errors import KappaLensError


def harness(
    *,
    data: str,
    kappa: str = SAVED_EDIT,
    model: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    loading: ModelFlags = ModelFlags(),
    reading: ReadingFlags = ReadingFlags(),
) -> None:
    """Score a saved edit in lm-evaluation-harness, on the plain Hugging Face model.

    Args:
        data: A question set, whose held-out questions are asked.
        kappa: The edit that `kappa-lens run` saved, as a path or as hf://USER/REPO/FILE.
        model: By default the one that the edit was fitted on, at the same revision.
        limit: Ask this many of the held-out questions.
        seed: Seeds the sample.
    """
    from kappa_lens.analysis.harness import harness_accuracies, require_harness
    from kappa_lens.engine import load_plain_model

    edit = load_edit(kappa)
    require_harness(edit)
    questions = held_out(reading.load(data, seed=seed), edit, limit, seed)
    if any(question.answer is None for question in questions):
        raise KappaLensError("The harness needs every question's answer; add the answer key.")
    model = model or model_of(edit)
    loaded, tokenizer = load_plain_model(model, **vars(loading.following(edit.origin, model)))
    accuracies = harness_accuracies(loaded, tokenizer, edit, questions)
    print(f"lm-evaluation-harness, on {len(questions)} questions in every rotation")
    for name, accuracy in accuracies.items():
        print(f"{name:6}{accuracy:7.1%}")
