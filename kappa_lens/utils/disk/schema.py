"""Say which attributes of a class are stored, and under which names."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from kappa_lens.utils.disk.migrations import Record, upgraded

Stored = TypeVar("Stored")


class Schema(Generic[Stored]):
    """The stored form of one class. Its `kind` and its fields' names are part of the file format.

    `names` lists the attributes that are stored under their own names, with spaces between them,
    as for a `namedtuple`. A keyword gives a stored name and the attribute that it holds, so an
    attribute can be renamed without a change to any file.
    """

    def __init__(self, kind: str, cls: type[Stored], names: str, **renamed: str) -> None:
        self.kind, self.cls = kind, cls
        self.attributes: Mapping[str, str] = {name: name for name in names.split()} | renamed

    def record(self, value: Stored) -> Record:
        """Return the fields to store."""
        return {name: getattr(value, attribute) for name, attribute in self.attributes.items()}

    def build(self, record: Mapping[str, Any]) -> Stored:
        """Make the object from a record that this or any earlier release stored."""
        fields = upgraded(self.kind, dict(record))
        return self.cls(**{attribute: fields[name] for name, attribute in self.attributes.items()})
