"""A study's probes, fitted again on other activations, other labels or fewer of them."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.data.splits import category_groups
from kappa_lens.maths.intervals import share_interval
from kappa_lens.maths.options import Logits, accuracy, is_right
from kappa_lens.probing.activations import Activations, only_layers, question_rows
from kappa_lens.probing.option_probe import best_option_layer, fit_option_probe, score_options
from kappa_lens.probing.probes import fit_layers, fit_mlp_layers

Scorer = Callable[[Activations], Logits]

_FEWEST_LABELS = 8
_DRAWS = 3
# The option probe is one vector, so by luck it leans towards or away from the right options in
# every question at once. A single shuffle can land 30 points from chance.
_OPTION_SHUFFLES = 16


def refit(activations: Activations, probe: str) -> tuple[Scorer, int]:
    """That kind of probe and its layer, chosen with its penalty on validation like the real one."""
    train, validation = activations.split("train"), activations.split("validation")
    if probe == "option_probe":
        vectors, by_layer = fit_option_probe(train, validation)
        layer = best_option_layer(by_layer)
        return partial(score_options, vectors[layer], layer=layer), layer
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
    return partial(logits, layer=best), best


def at_layer(activations: Activations, layer: int) -> Activations:
    return only_layers(activations, layer, layer + 1)


def on_shuffled_labels(activations: Activations, probe: str, seed: int) -> Float[Tensor, " prompt"]:
    """For each test row, the share of shuffles whose probe answers it rightly."""
    generator, test = torch.Generator().manual_seed(seed), activations.split("test")
    right = []
    for _ in range(_OPTION_SHUFFLES if probe == "option_probe" else 1):
        score, _ = refit(_shuffled(activations, generator), probe)
        right.append(is_right(score(test), test.answers))
    return torch.stack(right).mean(0)


def _shuffled(activations: Activations, generator: torch.Generator) -> Activations:
    """Answers are swapped among rows with the same split and option count."""
    answers = activations.answers.clone()
    for split in ("train", "validation"):
        rows = torch.tensor(activations.rows(split))
        for count in activations.n_options[rows].unique():
            alike = rows[activations.n_options[rows] == count]
            answers[alike] = answers[alike[torch.randperm(len(alike), generator=generator)]]
    return replace(activations, answers=answers)


def on_other_categories(activations: Activations, probe: str) -> Logits:
    """Each test row is read by a probe that was fitted and tuned without its category."""
    groups = torch.tensor(category_groups([prompt.question for prompt in activations.prompts]))
    test, test_groups = activations.split("test"), groups[activations.rows("test")]
    logits = torch.zeros_like(test.option_logits)
    for group in test_groups.unique():
        score, _ = refit(activations.select((groups != group).tolist()), probe)
        logits[test_groups == group] = score(test.select((test_groups == group).tolist()))
    return logits


def on_fewer_labels(activations: Activations, probe: str, seed: int) -> Iterator[dict[str, Any]]:
    """Test accuracy by the number of training questions, as the mean of a few draws of them."""
    train = [rows for rows in question_rows(activations) if activations.splits[rows][0] == "train"]
    validation, test = activations.rows("validation"), activations.split("test")
    counts = [_FEWEST_LABELS * 2**n for n in range(len(train).bit_length())]
    for count in [*(count for count in counts if count < len(train)), len(train)]:
        right = []
        for draw in range(_DRAWS if count < len(train) else 1):
            sample = sorted(random.Random(seed + draw).sample(range(len(train)), count))
            rows = [row for n in sample for row in range(train[n].start, train[n].stop)]
            score, _ = refit(activations.select([*rows, *validation]), probe)
            right.append(is_right(score(test), test.answers))
        found = share_interval(torch.stack(right).mean(0).numpy(), test.clusters, seed)
        yield {"questions": count} | found.columns("accuracy")
