"""Watch a user's hooks in plain passes, to learn whether the fast paths may be tried at all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kappa_lens.data.prompts import Prompt
from kappa_lens.engine.model import Model
from kappa_lens.engine.user_hooks.routing import UserHook
from kappa_lens.engine.user_hooks.views import NeedsPlainPass, Scrambled
from kappa_lens.utils.patches import TemporaryPatches, lock_of, pytorch_hooks

HOOKS_DIFFER = "Your hooks look at other positions, keep state or draw at random"


def obstacle_in_hooks(model: Model, prompt: Prompt, for_replay: bool) -> str | None:
    """Say why the user's hooks need plain passes, or return None if nothing shows that yet."""
    functions: list[Any] = [function for _, function in model.fwd_hooks]
    for point in model.user_points:
        functions += [getattr(handle, "user_hook", None) for handle in point.fwd_hooks]
    if any(map(_is_edit, functions)):
        return "One of your hooks is an edit, which follows the tokens of each pass"

    tokens = torch.tensor([prompt.tokens])
    run = partial(model.run, tokens, attention_mask=torch.ones_like(tokens, device=model.device))
    survey, patches = _Survey(len(prompt.tokens)), TemporaryPatches()
    with lock_of(model.raw):
        others = pytorch_hooks(model.modules)
        if not (model.user_points or others):
            return None
        try:
            for table, key in others:
                patches.set(table, key, partial(survey.call_pytorch_hook, table[key]))
            run(prompts=[prompt], route=survey)
        finally:
            patches.end()
    if survey.obstacle or not (for_replay and model.user_points):
        return survey.obstacle
    try:
        run(prompts=[prompt] * Scrambled.N_ROWS, route=Scrambled())
    except NeedsPlainPass:
        return HOOKS_DIFFER
    return None


class _Survey:
    """Calls each hook as usual, and notes any that the fast paths could not serve."""

    def __init__(self, length: int) -> None:
        self.obstacle: str | None = None
        self._length = length
        self._called: set[UserHook] = set()

    def call(self, hook: UserHook, activation: Tensor) -> Tensor:
        subject = f"Your hook on {hook.point.name}"
        is_by_token = isinstance(activation, Tensor) and activation.shape[:2] == (1, self._length)
        if not is_by_token or hook in self._called:
            self.obstacle = f"{subject} is not given one activation a token"
            return hook(activation)
        self._called.add(hook)
        before = activation.clone()
        result = hook(activation)
        # It is there for what it records, so it must see every pass, and see it whole.
        if _shares_memory(result, activation) and torch.equal(activation, before):
            self.obstacle = f"{subject} only reads"
        return result

    def finish(self) -> None:
        return None

    def call_pytorch_hook(self, function: Callable[..., Any], module: Any, *given: Any) -> Any:
        """Such a hook may take a module's inputs and outputs in any form, so none is routed."""
        tensors = _tensors_in(given)
        before = [tensor.clone() for tensor in tensors]
        result = function(module, *given)
        is_new = [all(each is not old for old in tensors) for each in _tensors_in(result)]
        if any(is_new) or not all(map(torch.equal, tensors, before)):
            kind = type(module).__name__
            self.obstacle = f"Your PyTorch hook on a {kind} changes it outside a hook point"
        return result


def _is_edit(function: Any) -> bool:
    home = getattr(getattr(function, "func", None), "__module__", None) or ""
    return home.startswith("kappa_lens.edits.hooks")


def _shares_memory(result: Any, activation: Tensor) -> bool:
    return isinstance(result, Tensor) and result.data_ptr() == activation.data_ptr()


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
