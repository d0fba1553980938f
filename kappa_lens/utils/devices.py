"""Moving tensors to a GPU without waiting for it, and coping when it is full."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Result = TypeVar("Result")

CPU = torch.device("cpu")
_COPIES = WeakIdKeyDictionary()  # by tensor, then by device: its version, and the copy


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A blocking copy, which indexing with a CPU tensor also makes, lets the GPU run dry."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def cached_on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """For an edit's weights: they are sent once, and stay for as long as `tensor` is unchanged."""
    if tensor.device == device or tensor.requires_grad or tensor.is_inference():
        return to_device(tensor, device)
    copies = _COPIES.setdefault(tensor, {})
    if device not in copies or copies[device][0] != tensor._version:
        with torch.inference_mode(False):  # so that a later pass may take gradients through it
            copies[device] = tensor._version, to_device(tensor, device)
    return copies[device][1]


def downloaded(tensors: Sequence[Tensor]) -> list[Tensor]:
    """On the CPU, after one wait for them all. They must have one dtype."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([to_device(tensor, tensors[0].device).flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def index_on_device(tensor: Tensor, *indices: Tensor) -> Tensor:
    """`tensor[indices]`, for indices on the CPU."""
    return tensor[tuple(to_device(index, tensor.device) for index in indices)]


def is_out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def where_it_fits(work: Callable[[torch.device], Result], device: torch.device) -> Result:
    """On that device if it is a CUDA one with room, and else on the CPU."""
    if device.type == "cuda":
        try:
            return work(device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    return work(CPU)
