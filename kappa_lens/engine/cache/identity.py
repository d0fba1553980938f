"""Identify what decides a model's outputs, so that no cached result serves another model."""

from importlib.metadata import version
from typing import Any

import torch
from torch.nn.modules import module as global_hooks

from kappa_lens import __version__
from kappa_lens.engine.model import Model
from kappa_lens.utils.fingerprint import OpaqueError, fingerprint
from kappa_lens.utils.patches import WATCHERS, lock_of

_LIBRARIES = ("transformer_lens", "transformers", "accelerate", "torch")
_QUANTISER = "bitsandbytes"
_NO_EFFECT = (
    *("training", "context_level", "is_caching", "_output_capturing_hooks_installed"),
    *("_name_or_path", "name_or_path", "_forward_pre_hooks_with_kwargs"),
)


def model_fingerprint(model: Model) -> str | None:
    """Return a digest of its weights and settings, or None if some are not in memory.

    Every weight is read every time, since nothing records a change made in place.
    """
    tensors = {id(t): t for m in model.modules for t in (*m.parameters(False), *m.buffers(False))}
    scales = [_scales(m) for m in model.modules if type(m).__module__.startswith(_QUANTISER)]
    configs = [model.raw.cfg]
    if model.config is not None:
        configs += [model.config, model.config.get_text_config()]
    with lock_of(model.raw):  # a pass in another thread changes some settings
        settings = [
            (type(owner).__name__, _settings(owner)) for owner in (*model.modules, *configs)
        ]
    try:
        return fingerprint(
            [__version__, *map(version, _LIBRARIES)],
            [model.device.type, _matmul_precision()],
            torch.is_autocast_enabled(model.device.type),
            list(tensors.values()),
            scales and [version(_QUANTISER), scales],
            settings,
        )
    except OpaqueError:
        return None


def _scales(layer: Any) -> Any:
    """Return a quantised layer's scales, which are no parameters.

    Its `state_dict` would have them too, but may repack the layer.
    """
    if state := getattr(layer.weight, "quant_state", None):
        return state.as_dict(packed=True)
    scales = getattr(layer.weight, "SCB", None)  # until its first pass
    return getattr(getattr(layer, "state", None), "SCB", None) if scales is None else scales


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set through PyTorch's newer switches
        backends: Any = torch.backends
        return f"{backends.cuda.matmul.fp32_precision} {backends.mkldnn.matmul.fp32_precision}"


def runs_foreign_code(model: Model) -> bool:
    """Tell whether a hook, a patched method or remote code would run. No digest covers those."""
    if model.user_points:
        return True
    functions = [
        *global_hooks._global_forward_hooks.values(),
        *global_hooks._global_forward_pre_hooks.values(),
    ]
    with lock_of(model.raw):
        for module in model.modules:
            functions += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
            functions.append(vars(module).get("forward", type(module).forward))
    plain = [getattr(function, "func", function) for function in functions]
    # `functools.wraps` copies `__module__`, but not the globals of where the wrapper was written.
    homes = [getattr(function, "__module__", None) or "" for function in plain]
    homes += [getattr(function, "__globals__", {}).get("__name__", "") for function in plain]
    libraries = {home.partition(".")[0] for home in homes if home != WATCHERS}
    return not libraries <= {*_LIBRARIES, _QUANTISER}


def _settings(owner: Any) -> dict[str, Any]:
    """Return the settings that are plain values, such as a norm's epsilon."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            parts = value.items() if isinstance(value, dict) else value
            return bool(value) and all(map(is_plain, parts))
        return value is None or isinstance(value, str | int | float)

    # The Bridge's private attributes only track what has happened during a pass.
    skips_private = type(owner).__module__.startswith("transformer_lens")
    return {
        name: value
        for name, value in vars(owner).items()
        if name not in _NO_EFFECT and not (skips_private and name.startswith("_"))
        if value is not None and is_plain(value)
    }
