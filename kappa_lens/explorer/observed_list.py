"""A list trait that notices changes in place, as `traitlets.List` does not."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import traitlets


def _observed(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `list`. It runs on a copy, so a change that is refused leaves no trace."""

    def wrapper(self: "ObservedList", *args: Any, **kwargs: Any) -> Any:
        before, changed = list(self), list(self)
        result = method(changed, *args, **kwargs)
        list.__setitem__(self, slice(None), self._check(changed))
        if self != before:
            self._on_change(self, before)
        return self if result is changed else result  # += and *= return the list itself

    return wrapper


class ObservedList(list[Any]):
    """A list whose every change is checked, and then reported.

    Args:
        check: Returns the items to keep, or raises an error.
        on_change: Is called with this list and its earlier items.
    """

    def __init__(
        self,
        items: Iterable[Any],
        check: Callable[[list[Any]], list[Any]],
        on_change: Callable[["ObservedList", list[Any]], None],
    ) -> None:
        super().__init__(check(list(items)))
        self._check = check
        self._on_change = on_change

    def __reduce__(self) -> tuple[Any, ...]:
        """Make copies and pickles plain lists, which do not drag the observer along."""
        return list, (list(self),)

    append = _observed(list.append)
    clear = _observed(list.clear)
    extend = _observed(list.extend)
    insert = _observed(list.insert)
    pop = _observed(list.pop)
    remove = _observed(list.remove)
    reverse = _observed(list.reverse)
    sort = _observed(list.sort)
    __delitem__ = _observed(list.__delitem__)
    __iadd__ = _observed(list.__iadd__)
    __imul__ = _observed(list.__imul__)
    __setitem__ = _observed(list.__setitem__)


class ObservedListTrait(traitlets.List):
    """A trait for which `append` and the like act as an assignment does.

    `check` takes the trait's owner and the items. It returns the items to keep, or raises an error.
    """

    def __init__(self, check: Callable[[Any, list[Any]], list[Any]]) -> None:
        super().__init__()
        self._check = check

    def validate(self, owner: Any, value: Any) -> ObservedList:
        items = super().validate(owner, value) or []
        return ObservedList(items, partial(self._check, owner), partial(self._notify, owner))

    def _notify(self, owner: Any, items: ObservedList, before: list[Any]) -> None:
        if items is self.get(owner):  # and not a list that an assignment has replaced
            change = {"name": self.name, "old": before, "new": items, "owner": owner}
            owner.notify_change(traitlets.Bunch(type="change", **change))
