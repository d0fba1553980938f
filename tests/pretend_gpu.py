"""GPUs that exist only as labels: values stay on the CPU, and CUDA's rules about devices hold.

It finds tensors that meet on different devices, and counts the times that the host would wait. It
says nothing of how kernels round or how fast they are.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")
FREE_BYTES = 2**33
_MOVES = {"to", "cpu", "cuda", "type_as"}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}
_FOLLOW_THE_FIRST = {"copy_", "expand_as", "view_as", "reshape_as"}
_PASSED_ON = {"__set__", "_parse_to", "device", "_has_compatible_shallow_copy_type"}


def device_of(tensor):
    """The label is on the storage, so that views share it."""
    return getattr(tensor.untyped_storage(), "pretended_device", CPU)


def _labelled(values, device):
    for tensor in _tensors(values):
        if not tensor.is_meta:
            tensor.untyped_storage().pretended_device = device
    return values


def _tensors(values):
    found = tree_leaves(list(values) if isinstance(values, tuple) else values)
    return [value for value in found if isinstance(value, Tensor)]


def _named(device):
    device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


class Gpus(TorchFunctionMode):
    """`waits` counts by operation. `uploads` has each tensor that went from the CPU to a GPU."""

    def __init__(self):
        super().__init__()
        self.waits, self.uploads, self.downloaded_bytes = Counter(), [], 0
        self.is_full = lambda tensor: False

    def __torch_function__(self, function, types, arguments=(), settings=None):
        name, settings = getattr(function, "__name__", ""), dict(settings or {})
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in _PASSED_ON:
            return function(*arguments, **settings)
        if name in _MOVES:
            return self._move(function, arguments, settings)
        if settings.get("device") is not None:
            return self._create(function, arguments, settings)
        if name == "grad":  # each gradient lies where its input does
            found = function(*arguments, **settings)
            pairs = zip(found, _tensors(arguments[1]), strict=True)
            return tuple(_labelled(slope, device_of(source)) for slope, source in pairs)
        inputs = _tensors([list(arguments), settings])
        devices = {device_of(t) for t in inputs if t.ndim or device_of(t) != CPU}
        if devices <= {CPU}:
            return function(*arguments, **settings)
        device = self._device_for(name, arguments, devices)
        if name == "histc":  # which takes integers on CUDA alone
            arguments = arguments[0].float(), *arguments[1:]
        return _labelled(function(*arguments, **settings), device)

    def _attribute(self, getter, tensor):
        name, device = getattr(getter.__self__, "__name__", ""), device_of(tensor)
        if device == CPU:
            return getter(tensor)
        pretended = {"device": device, "is_cuda": True, "is_cpu": False}
        return pretended[name] if name in pretended else _labelled(getter(tensor), device)

    def _device_for(self, name, arguments, devices):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda tensor to numpy")
        self.waits.update({name} & _READS)
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(*arguments)
        if name in _FOLLOW_THE_FIRST:
            return device_of(arguments[0])
        if len(devices) > 1:
            raise RuntimeError(f"{name}: Expected all tensors on one device, but found {devices}")
        return devices.pop()

    def _indexed(self, tensor, index, value=None):
        device, indices = device_of(tensor), [i for i in _tensors(index) if i.ndim]
        if any(device_of(i) not in (CPU, device) for i in indices):
            raise RuntimeError("indices should be either on cpu or on the same device")
        parts = index if isinstance(index, tuple) else [index]
        has_lists = any(isinstance(part, list) for part in parts)
        if has_lists or any(device_of(i) == CPU or i.dtype == torch.bool for i in indices):
            self.waits["index"] += 1
        if (indices or has_lists) and getattr(value, "ndim", 0) and device_of(value) != device:
            raise RuntimeError("index_put: Expected all tensors on one device")
        return device

    def _move(self, function, arguments, settings):
        tensor, *given = arguments
        source = target = device_of(tensor)
        dtype = tensor.dtype
        if function.__name__ in ("cpu", "cuda"):
            target = _named(function.__name__)
        for value in (*given, settings.get("device"), settings.get("dtype")):
            if isinstance(value, Tensor):
                target, dtype = device_of(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device) or type(value) is int:
                target = _named(value)
        if target.type == "meta" or tensor.is_meta:
            return function(*arguments, **settings)
        if source != target:
            self._note_copy(tensor, source, target, settings.get("non_blocking", False))
        return _labelled(tensor.to(dtype, copy=source != target or "copy" in settings), target)

    def _note_copy(self, tensor, source, target, non_blocking):
        if target == CPU:
            self.waits["download"] += 1
            self.downloaded_bytes += tensor.nbytes
        elif source == CPU:
            if self.is_full(tensor):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self.waits["upload"] += not non_blocking
            self.uploads.append((tensor, target))

    def _create(self, function, arguments, settings):
        if (device := _named(settings["device"])).type == "meta":
            return function(*arguments, **settings)
        if getattr(settings.get("generator"), "device", device).type != device.type:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        made = function(*arguments, **settings | {"device": CPU})
        if device != CPU and function.__name__ in ("tensor", "as_tensor"):
            self.waits["upload"] += 1
        is_given = any(made is tensor for tensor in _tensors(arguments))
        return _labelled(made.clone() if is_given and device_of(made) != device else made, device)


@contextmanager
def pretended():
    stand_ins = {
        "mem_get_info": lambda device=None: (FREE_BYTES, FREE_BYTES),
        "get_device_capability": lambda device=None: (9, 0),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **stand_ins))
        yield stack.enter_context(Gpus())


def place(model, devices):
    """On one GPU, or with the later half of its blocks on a second, as a `device_map` does."""
    first, last = _named(devices[0]), _named(devices[-1])
    is_bridge = hasattr(model, "adapter")
    _put(model, first)
    if is_bridge:
        _put(model.original_model, first)
    model.cfg.device = str(first)
    if first != last:
        for module in (*model.blocks[len(model.blocks) // 2 :], model.ln_final, model.unembed):
            _put(module, last)
            module.register_forward_pre_hook(_carrying_to(last), with_kwargs=True, prepend=True)
    return model


def _put(root, device):
    for module in root.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                tensor.data = _labelled(tensor.data.clone(), device)


def _carrying_to(device):
    def carry(_, arguments, settings):
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), (arguments, settings))

    return carry
