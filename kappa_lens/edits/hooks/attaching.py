"""Put an edit's hooks on a model: as (name, function) pairs, or for one `with` block."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kappa_lens.edits.hooks.edit_hooks import EditHooks
from kappa_lens.edits.hooks.edited_model import EditedModel
from kappa_lens.edits.hooks.hugging_face import is_plain, plain_hooks
from kappa_lens.edits.hooks.live_models import live_models
from kappa_lens.edits.hooks.watching import Watcher
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.adapters import Hook, require_hooks, require_lens_model
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.patches import lock_of

LOGITS = "unembed.hook_out"


class _HookPairs:
    """The owner of some (name, function) pairs. It watches their models while any pair lives."""

    def __init__(self, hooks: EditHooks, models: Sequence[Any]) -> None:
        self._hooks = hooks
        self._targets: list[EditedModel] = []
        for watcher in map(Watcher.of, models):
            watcher.start()
            weakref.finalize(self, watcher.stop)
            self._targets.append(EditedModel(watcher, hooks.edit.origin))

    def listed(self, point: str) -> list[Hook]:
        first_point = hook_name(point, self._hooks.layers[0])
        check = partial(_require_reached, weakref.ref(self), first_point)
        for target in self._targets:
            target.watcher.checks.append(check)
            weakref.finalize(self, target.watcher.checks.remove, check)
        sites: dict[str, int | None] = {
            hook_name(point, layer): layer for layer in self._hooks.layers
        }
        if self._hooks.edit.writes_logits:
            sites[LOGITS] = None
        return [(name, partial(self._fire, name, layer)) for name, layer in sites.items()]

    def _fire(self, name: str, layer: int | None, activation: Tensor, hook: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._fire)(name, layer, activation, hook)
        # A Bridge passes wrappers of its hook points, which share their `ctx`.
        owners = (target for target in self._targets if target.watcher.has_point(name, hook.ctx))
        if (target := next(owners, None)) is None:
            raise KappaLensError(
                "These hooks were made before this model was, or for another; call edit.hooks() "
                "again, or use `with edit.applied(model)`."
            )
        target.check()
        if layer is None:
            return self._hooks.on_logits(target, activation)
        return self._hooks.on_residual(target, layer, activation)


def _require_reached(reference: "weakref.ref[_HookPairs]", first_point: str) -> None:
    """Refuse a pass that starts too late for the pairs, if they are attached.

    Such a pass may skip all of their layers, so the hooks themselves cannot notice it.
    """
    if (pairs := reference()) is None:
        return
    for target in pairs._targets:
        if (call := target.watcher.call) and call.first_layer:
            point = target.watcher.model.hook_dict[first_point]
            attached = (getattr(handle, "user_hook", None) for handle in point.fwd_hooks)
            if any(getattr(hook, "func", None) == pairs._fire for hook in attached):
                pairs._hooks.require_reached(target)


def as_pairs(hooks: EditHooks, model: Any = None, point: str = "resid_post") -> list[Hook]:
    """Return the hooks as pairs, for that TransformerLens model or for any that exists now."""
    if not hooks.layers:
        return []
    if model is None:
        return _HookPairs(hooks, live_models()).listed(point)
    model = uncompiled(model)
    require_lens_model(model)
    return _HookPairs(hooks, [model]).listed(point)


@contextmanager
def attached(hooks: EditHooks, model: Any, target: EditedModel | None = None) -> Iterator[None]:
    """Attach the hooks for one `with` block, and leave every other hook alone."""
    model = uncompiled(model)
    watcher = Watcher.of(model)
    target = target or EditedModel(watcher, hooks.edit.origin)
    target.check(depth=5)
    residuals = {layer: partial(hooks.on_residual, target, layer) for layer in hooks.layers}
    logits = partial(hooks.on_logits, target) if hooks.edit.writes_logits else None
    with ExitStack() as stack:
        if residuals:
            watcher.start()
            stack.callback(watcher.stop)
            watcher.rewinds.append(hooks.tracker.tokens_to_refill)
            stack.callback(watcher.rewinds.remove, hooks.tracker.tokens_to_refill)
            check = partial(hooks.require_reached, target)
            watcher.checks.append(check)
            stack.callback(watcher.checks.remove, check)
            stack.enter_context(_EAGER.held())
            on_model = plain_hooks if is_plain(model) else _lens_hooks
            stack.enter_context(on_model(model, residuals, logits))
        yield
    if hooks.has_acted is False:
        warn(
            "The edit never acted, because no call reached the position in at= or start=.", depth=5
        )


@contextmanager
def _lens_hooks(
    model: Any,
    residuals: Mapping[int, Callable[[Tensor], Tensor]],
    logits: Callable[[Tensor], Tensor] | None,
) -> Iterator[None]:
    functions = {hook_name("resid_post", layer): change for layer, change in residuals.items()}
    if logits:
        functions[LOGITS] = logits
    points, handles = model.hook_dict, []
    require_hooks(points, functions)
    try:
        with lock_of(model):
            for name, function in functions.items():
                # Permanent, so that it outlasts a `reset_hooks` within the block.
                points[name].add_hook(partial(_without_point, function), is_permanent=True)
                handles.append((points[name], points[name].fwd_hooks[-1]))
        yield
    finally:
        with lock_of(model):
            for point, handle in handles:
                handle.hook.remove()
                point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def _without_point(function: Callable[[Tensor], Tensor], activation: Tensor, hook: Any) -> Tensor:
    return function(activation)


def uncompiled(model: Any) -> Any:
    return model._orig_mod if type(model).__name__ == "OptimizedModule" else model


class _Eager:
    """Switches `torch.compile` off while any block is open. Compiled code would skip new hooks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._stack = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._stack.close()


_EAGER = _Eager()
