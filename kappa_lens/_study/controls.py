"""What else could explain a probe that beats the model."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kappa_lens._activations import Activations, only_layers
from kappa_lens._engine.engine import Engine
from kappa_lens._maths.options import Logits, accuracy
from kappa_lens._option_probe import best_option_layer, fit_option_probe, score_options
from kappa_lens._probes import fit_layers, fit_mlp_layers
from kappa_lens._study.bench import Fold
from kappa_lens._study.wording import bag_of_words, longest_option

_NO_QUESTION = "Which of these is correct?"
_PROBES = {"knowledge_probe": "", "mlp_probe": "_mlp", "option_probe": "_option"}  # and suffixes


def run_controls(engine: Engine, folds: Sequence[Fold], seed: int) -> list[dict[str, Logits]]:
    """Each fold's logits on its test rows, by control."""
    unasked = [
        engine.prompter.prompt(replace(prompt.question, text=_NO_QUESTION), prompt.rotation)
        for prompt in folds[0].activations.prompts
    ]
    last_layer = max(layer for fold in folds for layer in _probed_layers(fold).values())
    choices_only = engine.collect(engine.reasoned(unasked), "Choices only", last_layer=last_layer)
    return [_controls(fold, choices_only, seed) for fold in folds]


def _controls(fold: Fold, choices_only: Activations, seed: int) -> dict[str, Logits]:
    activations, found = fold.activations, {}
    for probe, layer in _probed_layers(fold).items():
        suffix = _PROBES[probe]
        unasked = only_layers(replace(choices_only, splits=activations.splits), 0, layer + 1)
        at_layer = only_layers(activations, layer, layer + 1)
        found[f"choices_only{suffix}"] = _refit(unasked, probe)
        found[f"shuffled_label{suffix}"] = _refit(_shuffled(at_layer, seed), probe)
    found["longest_option"] = longest_option(activations.split("test"))
    return found | {"bag_of_words": bag_of_words(activations, "test")}


def _probed_layers(fold: Fold) -> dict[str, int]:
    probes = [probe for probe in _PROBES if probe in fold.tested]
    return {probe: fold.tested[probe].candidate.settings["layers"][0] for probe in probes}


def _refit(activations: Activations, probe: str) -> Logits:
    """That kind of probe, with its layer and penalty chosen on validation, like the real one."""
    train, validation, test = map(activations.split, ("train", "validation", "test"))
    if probe == "option_probe":
        vectors, by_layer = fit_option_probe(train, validation)
        layer = best_option_layer(by_layer)
        return score_options(vectors[layer], test, layer)
    probes = (
        fit_mlp_layers(train, validation)[0]
        if probe == "mlp_probe"
        else fit_layers(train, validation, ["knowledge"])[0][:, 0]
    )

    def logits(rows: Activations, layer: int) -> Logits:
        return probes[layer].logits(rows.layer(layer), rows.n_options)

    best = max(
        range(train.n_layers), key=lambda i: accuracy(logits(validation, i), validation.answers)
    )
    return logits(test, best)


def _shuffled(activations: Activations, seed: int) -> Activations:
    """Answers swapped among rows with the same split and option count."""
    generator = torch.Generator().manual_seed(seed)
    answers = activations.answers.clone()
    for split in ("train", "validation"):
        rows = torch.tensor(activations.rows(split))
        for count in activations.n_options[rows].unique():
            alike = rows[activations.n_options[rows] == count]
            answers[alike] = answers[alike[torch.randperm(len(alike), generator=generator)]]
    return replace(activations, answers=answers)
