"""Choose the faster matrix multiplication, by measuring."""

import os
import timeit
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


def fast_linear_layers() -> AbstractContextManager[Any]:
    """Send linear layers through oneDNN where it wins: twice as fast on some AMD processors.

    Both kernels compute in float32, so results differ by rounding alone.
    """
    wanted = os.environ.get("KAPPA_LENS_ONEDNN", "auto")
    return _OneDnn() if wanted == "1" or (wanted != "0" and _onednn_wins()) else nullcontext()


def _onednn_linear(
    inputs: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    # The operator behind torch.compile. The public `to_mkldnn` route copies twice, and is slower.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and not kwargs and not torch.is_grad_enabled():
            inputs, weight = args[:2]
            ordinary = type(weight) in (Tensor, torch.nn.Parameter) and weight.ndim == 2
            float32 = inputs.dtype == weight.dtype == torch.float32
            if ordinary and float32 and inputs.is_cpu and inputs.numel() >= 8192:
                return _onednn_linear(*args)
        return func(*args, **(kwargs or {}))

    def __exit__(self, *details: Any) -> None:
        with suppress(RuntimeError):  # Ctrl-C can come while PyTorch has taken the mode off
            super().__exit__(*details)


def end_fast_linear_layers(interruption: BaseException) -> None:
    """Leave the oneDNN mode after Ctrl-C, which can come just after the mode was entered."""
    # A frame may hold PyTorch's promise to put the mode back, which it keeps when it is freed.
    traceback.clear_frames(interruption.__traceback__)
    while isinstance(mode := torch.overrides._get_current_function_mode(), _OneDnn):
        mode.__exit__(None, None, None)


@cache
def _onednn_wins() -> bool:
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    inputs, weight = torch.ones(512, 1024), torch.ones(2048, 1024)
    return _speedup(lambda: _onednn_linear(inputs, weight), lambda: linear(inputs, weight)) > 1.18


def bfloat16_speedup(device: str) -> float:
    """Measure bfloat16's speed over float32's, on a product of a small model's size."""
    size = 1024 if device == "cpu" else 4096
    single = torch.ones(size, size, device=device)
    half = single.bfloat16()

    def product(matrix: Float[Tensor, "d d"]) -> float:
        return linear(matrix[: size // 2], matrix)[0, 0].item()  # reading it waits for a GPU

    with torch.no_grad(), fast_linear_layers():
        return _speedup(lambda: product(half), lambda: product(single))


def _speedup(new: Callable[[], Any], usual: Callable[[], Any]) -> float:
    # Taking turns, and the best of many, keep a busy moment from deciding it.
    rounds = [[timeit.timeit(work, number=1) for work in (new, usual)] for _ in range(16)]
    fastest_new, fastest_usual = map(min, zip(*rounds, strict=True))
    return fastest_usual / fastest_new
