"""Build a model of the same shape as the user's, which has never been trained.

It is built from the configuration, so it shares no module or hook with the user's. Its matrices are
windows on one pool of random numbers, little larger than the largest of them. Windows that overlap
give all but unrelated matrices, so an 8B model needs no second 16 GB.
"""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from kappa_lens.engine.model import Model
from kappa_lens.utils.memory import Budget
from kappa_lens.utils.patches import lock_of

_SPARE_VALUES = 2**24  # beyond the largest matrix, so that the windows can differ
_ALIGNMENT = 16  # values; matrix kernels are slower from an odd address
_USUAL_SPREAD = 0.02


def untrained_twin(model: Model, seed: int, budget: Budget) -> Any:
    """Build the untrained model.

    Only its residual stream means anything: to save room, it borrows the user's unembedding.
    """
    raw = model.raw
    with lock_of(raw):  # a pass in another thread changes some settings
        cfg = copy.deepcopy(raw.cfg)
        config = copy.deepcopy(raw.original_model.config) if model.is_bridge else None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        with _replacing_new_matrices(lambda matrix: matrix.to("meta")):
            twin = (
                _new_hooked_transformer(raw, cfg)
                if config is None
                else type(raw.original_model)(config)
            )
        settings = cfg if config is None else config.get_text_config()
        spread = getattr(settings, "initializer_range", None) or 0
        pool = _Pool(twin, model, spread if spread > 0 else _USUAL_SPREAD)
        _fill(twin, pool, model)
        if model.is_bridge:
            with _replacing_new_matrices(pool.window):  # a Bridge splits some matrices into copies
                adapter = type(raw.adapter)(cfg)
                adapter.prepare_model(twin.eval())
                twin = type(raw)(twin, adapter, raw.tokenizer)
    budget.admit(twin, pool.values.nbytes if pool.values.is_cpu else 0)
    return twin.eval()


def _new_hooked_transformer(raw: Any, cfg: Any) -> Any:
    cfg.tokenizer_name = None
    cfg.seed = None
    cfg.init_weights = False
    cfg.load_in_4bit = False
    cfg.n_devices = 1
    cfg.device = str(raw.W_E.device)
    twin = type(raw)(cfg, move_to_device=False)
    twin.tokenizer = raw.tokenizer
    return twin


def _replacing_new_matrices(replacement: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
    """Replace each matrix that this thread registers. Gains and biases keep their values."""
    thread = threading.get_ident()

    def replaced(_: Module, name: str, parameter: Parameter) -> Any:
        is_matrix = parameter.ndim > 1 and not name.startswith("b_")  # biases may have heads
        if is_matrix and threading.get_ident() == thread:
            return Parameter(replacement(parameter.detach()), requires_grad=False)
        return None

    return register_module_parameter_registration_hook(replaced)


class _Pool:
    """Normal values for the matrices of `twin`. A small model's windows do not overlap."""

    def __init__(self, twin: Module, model: Model, spread: float) -> None:
        shapes = [parameter.shape for parameter in twin.parameters() if parameter.is_meta]
        total = sum(shape.numel() + _ALIGNMENT for shape in shapes)
        vocabulary = len(model.lens.weight)
        in_blocks = (shape.numel() for shape in shapes if max(shape) < vocabulary)
        room = min(total, max(in_blocks, default=total) + _SPARE_VALUES)
        self.values = torch.randn(room, dtype=model.dtype).mul_(spread).to(model.device)
        self._used = 0

    def window(self, like: Tensor) -> Tensor:
        """Return the next view of the pool with that shape."""
        size, room = like.numel(), len(self.values)
        if size > room:  # an embedding, which is only looked up, so even its rows may overlap
            return self.values.as_strided(like.shape, ((room - like.shape[1]) // len(like), 1))
        start = self._used % (room - size + 1) // _ALIGNMENT * _ALIGNMENT
        self._used += size + _ALIGNMENT
        return self.values[start : start + size].view(like.shape)


def _fill(twin: Any, pool: _Pool, model: Model) -> None:
    """Give every parameter of the twin its values, on the model's device."""
    unembed = twin.get_output_embeddings() if model.is_bridge else twin.unembed
    for module in twin.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_meta:
                values = parameter.detach().to(model.device, model.dtype)
            elif module is unembed:
                values = model.lens.weight.to(model.device)
                values = values if model.is_bridge else values.T
            else:
                values = pool.window(parameter)
            module._parameters[name] = Parameter(values, requires_grad=False)
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.to(model.device)  # rotary angles keep their precision
