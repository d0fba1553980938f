"""From JSON, or the Python objects like it, to tables: finds the records wherever they sit."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from kappa_lens.data.loaders.chats import is_chat
from kappa_lens.data.loaders.grids import grid_table
from kappa_lens.data.loaders.names import loosely_named, named, split_named, squash
from kappa_lens.data.loaders.table import (
    MAX_COLUMNS,
    MAX_NESTING,
    BadRowError,
    Overrides,
    Row,
    Table,
    as_text,
    check_limit,
    most,
)
from kappa_lens.utils.errors import KappaLensError


class _TypedFloat(float):
    """A number that prints as it was typed, so that an option 1.50 keeps its zero."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if record[key] != value:
                record[key] = BadRowError(f"the key {key!r} appears twice")
    return record


parse_json = json.JSONDecoder(
    object_pairs_hook=_record, parse_float=_TypedFloat, strict=False
).decode


def json_tables(text: str, name: str, overrides: Overrides) -> list[Table]:
    try:
        try:
            document = parse_json(text)
        except ValueError as error:
            lines = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
            items = [(n, _parsed_line(line)) for n, line in lines.items()]
            # One line of an indented document can be whole JSON too, but never its first two.
            if not any(isinstance(item, dict | list) for _, item in items[:2]) or (
                text.lstrip().startswith("[") and not isinstance(items[0][1], list)
            ):
                raise KappaLensError(f"{name} is not valid JSON ({error}); repair it.") from error
            _check_nesting([item for _, item in items], name)
            return [_Finder(overrides).table(items, name)]
    except RecursionError:
        raise _too_deep(name) from None
    _check_nesting(document, name)
    return list(_Finder(overrides).tables(document, name))


def _parsed_line(line: str) -> Any:
    try:
        return parse_json(line)
    except ValueError as error:
        return BadRowError(f"it is not valid JSON ({getattr(error, 'msg', error)})")


def python_tables(source: Any, name: str, overrides: Overrides) -> list[Table]:
    def plain(value: Any, depth: int) -> Any:
        if value is None or isinstance(value, str):
            return value
        if depth > MAX_NESTING:
            raise _too_deep(name)
        if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, set | frozenset):
            return BadRowError("a set has no order")
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return list(_Finder(overrides).tables(plain(source, 0), name))


def with_class_names(
    records: list[dict[str, Any]], features: Mapping[str, Any], overrides: Overrides
) -> list[dict[str, Any]]:
    """A `datasets` ClassLabel is stored as a place among its names, not among the options."""
    for column, feature in features.items():
        if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
            continue
        is_answer = column == overrides.columns.get("answer") or named("answer", [column])
        # Names such as LABEL_0 only spell their own number out.
        is_numbered = all(name == f"LABEL_{n}" for n, name in enumerate(feature["names"]))
        if is_numbered or (is_answer and overrides.answers_are == "from-0"):
            continue
        names = dict(enumerate(feature["names"]))
        for record in records:
            if isinstance(record.get(column), int):
                record[column] = names.get(record[column])
    return records


def _check_nesting(document: Any, name: str) -> None:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise _too_deep(name)


def _too_deep(name: str) -> KappaLensError:
    return KappaLensError(f"{name} is nested over the limit of {MAX_NESTING} levels; flatten it.")


class _Finder:
    def __init__(self, overrides: Overrides) -> None:
        self.overrides = overrides
        given = overrides.columns.get("question")
        self.given = squash(given.split(".")[0]) if isinstance(given, str) else None

    def tables(self, node: Any, name: str, split: str | None = None) -> Iterator[Table]:
        if isinstance(node, dict):
            if isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):
                node = [node["columns"], *node["data"]]
            elif self._is_question(node) or self._as_columns(node) or named("context", node):
                node = [node]
            elif most(map(self._is_question, node.values())):
                node = [{"id": k, **v} if isinstance(v, dict) else v for k, v in node.items()]
            else:
                for key, child in node.items():
                    yield from self.tables(child, f"{name}:{key}", split_named(key) or split)
        if isinstance(node, BadRowError):
            raise KappaLensError(f"{name}: {node}; rename one.")
        if isinstance(node, list) and any(isinstance(item, dict | list) for item in node):
            yield self.table(list(enumerate(node, 1)), name, split)

    def table(self, items: list[tuple[int, Any]], name: str, split: str | None = None) -> Table:
        if all(_is_flat_list(item) for _, item in items):
            grid = [[as_text(value) for value in item] for _, item in items]
            return grid_table(grid, name, self.overrides, split)
        rows = [Row(number, cells) for number, item in items for cells in self._records(item, {})]
        if len(items) == 1:
            rows = [Row(number, row.cells) for number, row in enumerate(rows, 1)]
        return Table(name, rows, split)

    def _records(self, item: Any, shared: dict[str, Any]) -> Iterator[Any]:
        """An item's questions. Several may share a passage, whose other fields they inherit."""
        if is_chat(item):
            item = {"messages": item}
        if isinstance(item, list) and (nested := [x for x in item if self._has_questions(x)]):
            starts_with_passage = isinstance(item[0], str) or _is_flat_list(item[0])
            if starts_with_passage:
                item = {"context": item[0], "questions": nested[0]}
        if isinstance(item, list) and self._has_questions(item):
            yield from (record for child in item for record in self._records(child, shared))
        elif not isinstance(item, dict):
            yield item if isinstance(item, BadRowError) else BadRowError("it is not a record")
        elif records := self._as_columns(item):
            yield from (shared | record for record in records)
        elif self._is_question(item) or not (lists := self._question_lists(item)):
            yield shared | item
        else:
            fields = {key: value for key, value in item.items() if key not in lists}
            # The passage, under a name like "text". A quiz's title is no passage.
            if passages := [key for key in named("question", fields) if squash(key) != "title"]:
                fields.setdefault("context", fields.pop(passages[0]))
            check_limit("A record", len(fields), MAX_COLUMNS, "keys")
            for key in lists:
                yield from self._records(item[key], shared | fields)

    def _question_keys(self, node: dict[str, Any]) -> list[str]:
        keys = [k for k in node if squash(k) == self.given] or named("question", node)
        # Alone, a longer name may be a whole quiz's, such as "question_set".
        return keys or (loosely_named("question", node) if named("answer", node) else [])

    def _is_question(self, node: Any) -> bool:
        if not isinstance(node, dict):
            return False
        texts = [node[key] for key in self._question_keys(node)]
        if any(map(is_chat, texts)):
            return True
        if len(node) < 2:
            return False
        texts += [t[k] for t in texts if isinstance(t, dict) for k in named("question", t)]
        return any(isinstance(text, str) for text in texts) and not self._question_lists(node)

    def _question_lists(self, node: dict[str, Any]) -> list[str]:
        if named("options", node) or named("answer", node)[:1] not in ([], ["answers"]):
            return []
        options = named("vague options", node)
        return [k for k, v in node.items() if k not in options and self._has_questions(v)]

    def _has_questions(self, node: Any) -> bool:
        if not isinstance(node, list) or not node or not isinstance(first := node[0], dict):
            return False
        has_text = len(first) > 1 and bool(self._question_keys(first))
        return has_text or any(map(self._has_questions, first.values()))

    def _as_columns(self, node: dict[str, Any]) -> list[dict[str, Any]]:
        """Records from one list or mapping a column, as pandas writes them by default."""
        texts: Any = next((node[key] for key in self._question_keys(node)), None)
        keys = _keys(texts)
        by_row = isinstance(texts, dict) and not named("question", texts)
        if not keys or not (by_row or _is_flat_list(texts)):
            return []
        columns = {name for name, value in node.items() if _keys(value) == keys}
        # Anything else that holds several values would be copied whole into every record.
        if len(columns) < 2 or any(_keys(node[name]) for name in node.keys() - columns):
            return []
        check_limit("A record", len(node), MAX_COLUMNS, "keys")
        return [{n: v[key] if n in columns else v for n, v in node.items()} for key in keys]


def _keys(node: Any) -> list[Any]:
    if isinstance(node, list):
        return list(range(len(node)))
    return list(node) if isinstance(node, dict) else []


def _is_flat_list(node: Any) -> bool:
    return isinstance(node, list) and not any(isinstance(item, dict | list) for item in node)
