"""Put a function of ours between the model and each of a user's hooks, for one pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from kappa_lens.utils.patches import TemporaryPatches


@dataclass(frozen=True)
class UserHook:
    """One of a user's hooks. It equals itself in another pass, though it is attached anew.

    Attributes:
        point: The `HookPoint` that it is on.
        place: Its number among the user's hooks there.
        function: The PyTorch hook that TransformerLens made of it.
    """

    point: Any
    place: int
    function: Callable[..., Any] = field(compare=False)

    def __call__(self, activation: Tensor) -> Tensor:
        result = self.function(self.point, (activation,), activation)
        return activation if result is None else result


class HookRoute(Protocol):
    """Decides how a user's hooks are called in one pass."""

    def call(self, hook: UserHook, activation: Tensor) -> Tensor:
        """Stand in for the hook, and return the new activation."""

    def finish(self) -> None:
        """Do what remains once the model has run."""


def route_hooks(patches: TemporaryPatches, points: Iterable[Any], route: HookRoute) -> None:
    """Send the user's hooks on those points through `route`, until the patches end."""
    for point in dict.fromkeys(points):
        table = point._forward_hooks
        for place, handle in enumerate(filter(is_users, point.fwd_hooks)):
            key = handle.hook.id
            hook = UserHook(point, place, table[key])
            patches.undo.append(partial(_put_back, table, key, table[key]))
            table[key] = partial(_routed, route, hook)


def is_users(handle: Any) -> bool:
    """Tell a user's hook from those with which the Bridge wires up OPT and a few others."""
    home = getattr(getattr(handle, "user_hook", None), "__module__", None)
    return home != "transformer_lens.model_bridge.component_setup"


def _routed(route: HookRoute, hook: UserHook, _point: Any, _inputs: Any, output: Tensor) -> Tensor:
    return route.call(hook, output)


def _put_back(table: dict[int, Any], key: int, function: Any) -> None:
    if key in table:  # a hook from `fwd_hooks` is gone by now
        table[key] = function
