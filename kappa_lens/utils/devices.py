"""Move tensors to a GPU without waiting for it, and cope when it is full."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Result = TypeVar("Result")

CPU = torch.device("cpu")
# The last ends the errors of cuBLAS, cuDNN and cuSOLVER, which allocate for themselves.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
_COPIES = WeakIdKeyDictionary()  # by tensor, then by device: its version, and the copy


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor without blocking, so that the GPU's queue of work does not run dry."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def cached_on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device once, and reuse the copy until the tensor changes."""
    if tensor.device == device or tensor.requires_grad or tensor.is_inference():
        return to_device(tensor, device)
    copies = _COPIES.setdefault(tensor, {})
    version, copy = copies.get(device, (None, None))
    if version != tensor._version:
        with torch.inference_mode(False):  # so that a later pass may take gradients through it
            copy = to_device(tensor, device)
        copies[device] = tensor._version, copy
    return copy


def downloaded(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring tensors of one dtype to the CPU, with one wait for them all."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([to_device(tensor, tensors[0].device).flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def index_on_device(tensor: Tensor, *indices: Tensor) -> Tensor:
    """Return `tensor[indices]` without the blocking copy that CPU indices would cause."""
    return tensor[tuple(to_device(index, tensor.device) for index in indices)]


def is_out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in _OUT_OF_MEMORY)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def uses_tf32(device: torch.device) -> bool:
    """Tell whether float32 matrix products on that device round their inputs to 10 bits."""
    if device.type != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # once that is set, reading the older switch raises
        return matmul.fp32_precision == "tf32"
    return matmul.allow_tf32


def where_it_fits(work: Callable[[torch.device], Result], device: torch.device) -> Result:
    """Do the work on that device if it is a CUDA one with room, and otherwise on the CPU."""
    if device.type == "cuda":
        try:
            return work(device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    return work(CPU)
