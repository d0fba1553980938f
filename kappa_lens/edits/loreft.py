"""KAPPA's trained rival: an edit of the same rank and layer, fitted by gradient descent."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.base import Counts, Edit, Residual, State, Training
from kappa_lens.maths.softmax import standardiser
from kappa_lens.probing.activations import Activations, question_rows
from kappa_lens.utils import processes
from kappa_lens.utils.devices import cached_on_device
from kappa_lens.utils.progress import progress_bar

if TYPE_CHECKING:  # a study passes the engine in, so edits/ need not import it
    from kappa_lens.engine import Engine, LossGradients

RATES = (0.005, 0.025)
QUESTIONS_A_STEP = 16
FEWEST_STEPS, FEWEST_EPOCHS = 160, 4
_TURNING = 20  # the subspace starts at random, so it learns this many times as fast


@dataclass(frozen=True, eq=False)
class LowRankEdit(Edit):
    """LoReFT's edit (Wu et al. 2024), at the last token after `layer`.

    It sets the residual's coordinates in the orthonormal `basis` to `residual @ weight + bias`.
    """

    layer: int
    basis: Float[Tensor, "d_model rank"] = field(repr=False)
    weight: Float[Tensor, "d_model rank"] = field(repr=False)
    bias: Float[Tensor, " rank"] = field(repr=False)
    settings: Mapping[str, Any] = field(default_factory=dict)
    origin: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def layers(self) -> list[int]:  # type: ignore[override]
        return [self.layer]

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        parts = self.basis, self.weight, self.bias
        basis, weight, bias = (
            cached_on_device(part, residual.device).to(residual) for part in parts
        )
        return (residual @ (weight - basis) + bias) @ basis.T


@torch.inference_mode(False)  # whose tensors take no gradients
def train_loreft(training: Training, engine: "Engine", layer: int) -> list[LowRankEdit]:
    """Train at each learning rate, and keep the edit after 1/8, 1/4, 1/2 and all of the steps."""
    train = training.train
    questions = question_rows(train)
    random.Random(training.seed).shuffle(questions)
    # The same batches in every epoch, so that the engine can keep their keys and values.
    batches = [
        [row for rows in questions[n : n + QUESTIONS_A_STEP] for row in range(len(train))[rows]]
        for n in range(0, len(questions), QUESTIONS_A_STEP)
    ]
    steps = max(FEWEST_STEPS, FEWEST_EPOCHS * len(batches))
    schedule = list(islice(cycle(batches), steps))
    gradients, edits = engine.loss_gradients(train.prompts, layer), []
    for rate in RATES:
        descent = _descend(train, layer, gradients, schedule, rate, training.seed)
        shown = progress_bar(
            descent, "Training LoReFT", steps, unit="step", disable=not engine.progress
        )
        for step, (basis, weight, bias) in enumerate(shown, 1):
            if step in (steps // 8, steps // 4, steps // 2, steps):
                settings = {"layers": [layer], "rank": len(bias), "rate": rate, "steps": step}
                edits.append(LowRankEdit(layer, basis, weight, bias, settings))
    return processes.all_gather(edits)[0]


def _descend(
    train: Activations,
    layer: int,
    gradients: "LossGradients",
    schedule: list[list[int]],
    rate: float,
    seed: int,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Run Adam from an edit that changes nothing, and yield each step's basis, weight and bias.

    It reads standardised residuals and writes in units of their norm, so that the same rates
    suit every model and layer.
    """
    residuals = train.layer(layer).clone()
    width, rank = residuals.shape[1], int(train.n_options.max()) - 1
    mean, scale = (part[0, 0] for part in standardiser(residuals[None]))
    norm, scale = residuals.norm(dim=-1).mean(), scale / width**0.5
    span = torch.randn(width, rank, generator=torch.Generator().manual_seed(seed))
    reader, offset = torch.zeros(width, rank), torch.zeros(rank)
    for parameter in (span, reader, offset):
        parameter.requires_grad_()
    groups: Any = [{"params": [reader, offset]}, {"params": [span], "lr": _TURNING * rate}]
    optimiser = torch.optim.Adam(groups, lr=rate)
    for rows in schedule:
        with torch.enable_grad():
            coordinates = norm * (((residuals[rows] - mean) * scale) @ reader + offset)
            shifts = coordinates @ torch.linalg.qr(span).Q.T
            shifts.backward(gradients(rows, shifts.detach()) / len(rows))
        optimiser.step()
        optimiser.zero_grad()
        basis = torch.linalg.qr(span.detach()).Q
        change = norm * scale[:, None] * reader.detach()
        yield basis, basis + change, norm * offset.detach() - mean @ change
