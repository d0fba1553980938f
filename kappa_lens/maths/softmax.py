"""Fit many multinomial logistic regressions at once.

Each minimises mean cross-entropy + penalty / 2 · ‖W‖² on standardised features, with a free
bias: scikit-learn's objective for C = 1 / (rows · penalty). The features are turned to their
principal axes, where a diagonal is a good preconditioner, and conjugate gradients then run for
all sites, targets and penalties in the same matrix products.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from kappa_lens.maths.axes import leading_axes, principal_axes
from kappa_lens.maths.options import masked
from kappa_lens.utils.devices import cached_on_device, to_device
from kappa_lens.utils.layers import place_of

PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)
_MAX_STEPS = 500
_TOLERANCE = 1e-6
_NEGLIGIBLE = -1e4  # the logit of an empty slot; −inf would give NaN where it meets zero


@dataclass(frozen=True)
class LinearProbe:
    """A linear probe. Index it with the number of one of the model's layers to pick that layer.

    It computes `logits = activation @ weight + bias` in raw coordinates.

    Attributes:
        layers: The model's layers along the first axis, if it has only some of them.
    """

    weight: Float[Tensor, "*site d option"]
    bias: Float[Tensor, "*site option"]
    layers: tuple[int, ...] | None = None

    def __getitem__(self, site: int | tuple[int | slice, ...]) -> "LinearProbe":
        if self.layers is not None:
            layer, *head = site if isinstance(site, tuple) else (site,)
            site = (place_of(layer, self.layers, "probes"), *head)
        return LinearProbe(self.weight[site], self.bias[site])

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    def logits(
        self, activation: Float[Tensor, "*row d"], n_options: Int[Tensor, "*#row"] | None = None
    ) -> Float[Tensor, "*row option"]:
        """Apply the probe. With `n_options`, slots past a row's last option hold −inf."""
        weight = cached_on_device(self.weight, activation.device)
        bias = cached_on_device(self.bias, activation.device)
        logits = (activation.to(weight.dtype)[..., None, :] @ weight)[..., 0, :] + bias
        return logits if n_options is None else masked(logits, to_device(n_options, logits.device))


@dataclass(frozen=True)
class Examples:
    """Features at several sites, and several target distributions for the same rows."""

    features: Float[Tensor, "site row d"]
    targets: Float[Tensor, "target row option"]
    valid: Bool[Tensor, "target row option"]

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.features.to(device), self.targets.to(device), self.valid.to(device))


def fit_softmax(
    train: Examples,
    validation: Examples,
    penalties: Sequence[float] = PENALTIES,
    tolerance: float = _TOLERANCE,
) -> tuple[LinearProbe, Float[Tensor, "site target"], Float[Tensor, "site target"]]:
    """Fit a probe for each site and target, and return it with its validation loss and penalty."""
    features = train.features
    mean, scale = standardiser(features)
    standard = (features - mean) * scale
    axes, variances = principal_axes(standard)
    strengths = features.new_tensor(penalties)
    solution = _minimise(_with_bias(standard @ axes), variances, train, strengths, tolerance)

    weight, bias = _apply(solution[..., :-1], axes.mT), solution[..., -1]
    logits = _apply(weight, ((validation.features - mean) * scale).mT) + bias[..., None]
    loss, best = cross_entropy(logits, validation).min(-1)
    weight = weight.take_along_dim(best[..., None, None, None], 2)[:, :, 0] * scale[:, None]
    bias = bias.take_along_dim(best[..., None, None], 2)[:, :, 0]
    bias = bias - (weight.double() * mean[:, None]).sum(-1).to(bias.dtype)
    return LinearProbe(weight.mT.contiguous(), bias), loss, strengths[best]


def fit_shared(
    train: Examples,
    validation: Examples,
    penalties: Sequence[float] = PENALTIES,
    n_axes: int | None = None,
) -> tuple[Float[Tensor, "site d"], Float[Tensor, " site"], Float[Tensor, " site"]]:
    """Fit a conditional logit, in which one vector without a bias scores each option's features.

    Features are [site, (option row), d], centred over each row's options and zero in empty slots.
    There is one target. The result is as `fit_softmax`'s. With thousands of rows and of features,
    finding all the principal axes costs more than it saves. `n_axes` takes only so many, which
    changes the time and not the solution.
    """
    _, scale = standardiser(train.features)
    standard = train.features * scale
    strengths = standard.new_tensor(penalties)
    if n_axes is None or n_axes >= min(standard.shape[1:]):
        axes, variances = principal_axes(standard)
        solution = _minimise(_with_bias(standard @ axes), variances, train, strengths, _TOLERANCE)
        weight = _apply(solution[..., :-1], axes.mT)
    else:
        weight = _minimise_along_leading_axes(standard, train, strengths, n_axes)

    weight = weight * scale[:, None, None]
    logits = _apply(weight, validation.features.mT)
    by_option = logits.reshape(*weight.shape[:3], *validation.targets.mT.shape[1:])
    loss, best = cross_entropy(by_option, validation)[:, 0].min(-1)
    return weight[torch.arange(len(weight)), 0, best, 0], loss, strengths[best]


def standardiser(
    features: Float[Tensor, "site row d"],
) -> tuple[Float[Tensor, "site 1 d"], Float[Tensor, "site 1 d"]]:
    """Return what to subtract from the features, and then multiply by, to standardise them."""
    mean = features.mean(1, keepdim=True)
    spread = features.std(1, correction=0, keepdim=True)
    # A feature that varies by rounding alone must not be blown up to unit variance.
    rounding = 1e-5 * torch.maximum(mean.abs(), mean.square().mean(-1, keepdim=True).sqrt())
    return mean, torch.where(spread > rounding, 1 / spread, 0)


def cross_entropy(
    logits: Float[Tensor, "site target penalty option row"], rows: Examples
) -> Float[Tensor, "site target penalty"]:
    """Return the mean cross-entropy of each problem over the rows."""
    log_p = (logits + _floor(rows)).log_softmax(-2)
    return -(log_p * rows.targets.mT[:, None]).sum(-2).mean(-1)


def _apply(left: Float[Tensor, "site t p k a"], right: Float[Tensor, "site a b"]) -> Tensor:
    """Multiply all of a site's problems by that site's matrix, in one product."""
    return (left.flatten(1, 3) @ right).unflatten(1, left.shape[1:4])


def _floor(examples: Examples) -> Float[Tensor, "target 1 option row"]:
    """Return the offsets to the logits that rule out the empty slots."""
    return (~examples.valid.mT[:, None] * _NEGLIGIBLE).to(examples.features.dtype).contiguous()


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((-2, -1), keepdim=True)


def _with_bias(
    *coordinates: Float[Tensor, "site row _"],
) -> Float[Tensor, "site row axis_and_bias"]:
    """Join blocks of coordinates and a column of ones, in a single copy."""
    return torch.cat([*coordinates, torch.ones_like(coordinates[0][..., :1])], dim=-1)


def _minimise(
    design: Float[Tensor, "site row axis_and_bias"],
    variances: Float[Tensor, "site axis"],
    train: Examples,
    penalties: Float[Tensor, " penalty"],
    tolerance: float,
) -> Float[Tensor, "site target penalty option axis_and_bias"]:
    """Take preconditioned Polak–Ribière steps, until no problem expects to gain `tolerance`.

    Where each option has coordinates of its own, they share one row of weights.
    """
    variances = rearrange(torch.nn.functional.pad(variances, (0, 1), value=1), "s a -> s 1 1 1 a")
    sites, points, width = design.shape
    _, rows, n_slots = train.targets.shape
    ridge = penalties[:, None, None] * (torch.arange(width, device=design.device) < width - 1)
    targets = train.targets.mT[:, None].to(design.dtype).contiguous()
    shape = (sites, len(targets), len(penalties), n_slots)
    solution = design.new_zeros(*shape[:-1], n_slots * rows // points, width)
    logits = _floor(train).expand(*shape, rows).clone()
    direction, old_gradient = torch.zeros_like(solution), torch.zeros_like(solution)
    old_gain = torch.ones_like(solution[..., :1, :1])
    for _ in range(_MAX_STEPS):
        probabilities = logits.softmax(-2)
        errors = (probabilities - targets).reshape(*shape[:-1], -1, points)
        gradient = _apply(errors, design) / rows + ridge * solution
        curvature = _dot(probabilities, 1 - probabilities) / (rows * max(errors.shape[-2] - 1, 1))
        descent = -gradient / (curvature.clamp(min=1e-6) * variances + ridge)
        gain = -_dot(gradient, descent)
        moving = gain > tolerance
        if not moving.any():
            break
        momentum = (_dot(old_gradient - gradient, descent) / old_gain).clamp(min=0)
        direction = descent + momentum * direction
        direction = torch.where(_dot(direction, gradient) < 0, direction, descent) * moving
        change = _apply(direction, design.mT).view_as(logits)
        offset = _dot(ridge * solution, direction) - _dot(targets, change) / rows
        step = _line_search(logits, change, offset, _dot(ridge * direction, direction))
        solution += step * direction
        logits += step * change
        old_gradient, old_gain = gradient, gain.clamp(min=tolerance)
    return solution


def _minimise_along_leading_axes(
    features: Float[Tensor, "site row d"],
    train: Examples,
    penalties: Float[Tensor, " penalty"],
    n_axes: int,
) -> Float[Tensor, "site target penalty option d"]:
    """Split the features into their leading axes and the rest, and return the weights on them.

    A few axes hold most of the variance, and would otherwise force every step to be short. The
    two parts are orthogonal, so the penalty is the same as on the features themselves.
    `features` is overwritten with the rest, since a copy would raise a study's peak memory.
    """
    axes = leading_axes(features, n_axes)
    along = features @ axes
    features -= along @ axes.mT
    design = _with_bias(along, features)
    solution = _minimise(design, design[..., :-1].var(1), train, penalties, _TOLERANCE)
    on_axes, on_rest, _ = solution.split([axes.shape[-1], features.shape[-1], 1], dim=-1)
    return on_rest + _apply(on_axes - _apply(on_rest, axes), axes.mT)


def _line_search(logits: Tensor, change: Tensor, offset: Tensor, stiffness: Tensor) -> Tensor:
    """Find the step along a line by Newton's method, kept inside a shrinking bracket."""
    rows = logits.shape[-1]
    step = low = torch.zeros_like(offset)
    high = 20 / change.abs().amax((-2, -1), keepdim=True).clamp(min=1e-12)
    for _ in range(3):
        weighted = torch.addcmul(logits, step, change).softmax(-2) * change
        means = weighted.sum(-2, keepdim=True)
        slope = means.mean(-1, keepdim=True) + offset + step * stiffness
        bend = (_dot(weighted, change) - _dot(means, means)) / rows + stiffness
        low = torch.where(slope < 0, step, low)
        high = torch.where(slope < 0, high, step)
        newton = step - slope / bend.clamp(min=1e-30)
        step = torch.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
    return step
