"""Find the records of questions in JSON, or in Python's lists and dicts, wherever they sit."""

from collections.abc import Iterator, Mapping
from typing import Any

from kappa_lens.data.loaders.limits import MAX_COLUMNS, MAX_NESTING, check_limit
from kappa_lens.data.loaders.sources.chats import is_chat
from kappa_lens.data.loaders.sources.headers import table_from_rows
from kappa_lens.data.loaders.table import BadRowError, Overrides, Record, Row, Table
from kappa_lens.data.loaders.text.cells import as_text, most
from kappa_lens.data.loaders.text.literals import parse_json
from kappa_lens.data.loaders.text.names import loosely_named, named, normalise, split_in_name
from kappa_lens.utils.errors import KappaLensError

# Each item of a list or line of a file, with its number.
_NumberedItems = list[tuple[int, Any]]


def read_json(text: str, name: str, overrides: Overrides) -> list[Table]:
    """Read one JSON document, or JSON Lines."""
    finder = _RecordFinder(overrides)
    try:
        document = parse_json(text)
    except RecursionError:
        raise _nesting_error(name) from None
    except ValueError as error:
        items = _parse_lines(text, name)
        if not _is_json_lines(text, items):
            raise KappaLensError(f"{name} is not valid JSON ({error}); repair it.") from error
        _check_nesting([item for _, item in items], name)
        return [finder.make_table(items, name)]
    _check_nesting(document, name)
    return list(finder.find_tables(document, name))


def read_python_data(source: Any, name: str, overrides: Overrides) -> list[Table]:
    """Read nested lists and dicts as the same data in JSON would be read."""
    return list(_RecordFinder(overrides).find_tables(_to_json_types(source, name), name))


def _parse_lines(text: str, name: str) -> _NumberedItems:
    items = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            item = parse_json(line)
        except RecursionError:
            raise _nesting_error(name) from None
        except ValueError as error:
            item = BadRowError(f"it is not valid JSON ({getattr(error, 'msg', error)})")
        items.append((number, item))
    return items


def _is_json_lines(text: str, items: _NumberedItems) -> bool:
    """Tell JSON Lines from a damaged document, of which single lines may be whole JSON too."""
    first_two = [item for _, item in items[:2]]
    if text.lstrip().startswith("["):
        return isinstance(first_two[0], list)
    return any(isinstance(item, dict | list) for item in first_two)


def _to_json_types(value: Any, name: str, depth: int = 0) -> Any:
    if value is None or isinstance(value, str):
        return value
    if depth > MAX_NESTING:
        raise _nesting_error(name)
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_types(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item, name, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return BadRowError("a set has no order")
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _check_nesting(document: Any, name: str) -> None:
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise _nesting_error(name)


def _nesting_error(name: str) -> KappaLensError:
    return KappaLensError(f"{name} is nested over the limit of {MAX_NESTING} levels; flatten it.")


class _RecordFinder:
    """Walks through nested data, and recognises questions by the names of their keys."""

    def __init__(self, overrides: Overrides) -> None:
        self.overrides = overrides
        given = overrides.columns.get("question")
        self.given_key = normalise(given.split(".")[0]) if isinstance(given, str) else None

    def find_tables(self, node: Any, name: str, split: str | None = None) -> Iterator[Table]:
        """Yield a table for each list of records. Keys on the way to it may name its split."""
        if isinstance(node, BadRowError):
            raise KappaLensError(f"{name}: {node}; rename one.")
        items = self._as_items(node) if isinstance(node, dict) else node
        if isinstance(items, list):
            if any(isinstance(item, dict | list) for item in items):
                yield self.make_table(list(enumerate(items, 1)), name, split)
        elif isinstance(node, dict):
            for key, child in node.items():
                yield from self.find_tables(child, f"{name}:{key}", split_in_name(key) or split)

    def make_table(self, items: _NumberedItems, name: str, split: str | None = None) -> Table:
        if all(_is_flat_list(item) for _, item in items):
            cells = [[as_text(value) for value in item] for _, item in items]
            return table_from_rows(cells, name, self.overrides, split)
        rows = [Row(number, record) for number, item in items for record in self._records(item, {})]
        if len(items) == 1:  # All would be "row 1".
            rows = [Row(number, row.cells) for number, row in enumerate(rows, 1)]
        return Table(name, rows, split)

    def _as_items(self, node: Record) -> list[Any] | None:
        """Return the rows of a mapping that is a table, or None if it only wraps other data."""
        if isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):
            return [node["columns"], *node["data"]]  # pandas's orient="split".
        if self._is_question(node) or self._records_from_columns(node) or named("context", node):
            return [node]
        if most(map(self._is_question, node.values())):
            return [
                {"id": key, **item} if isinstance(item, dict) else item
                for key, item in node.items()
            ]
        return None

    def _records(self, item: Any, inherited: Record) -> Iterator[Record | BadRowError]:
        """Yield an item's questions. Those nested under a passage inherit its other fields."""
        item = self._with_keys(item)
        if self._has_questions(item):
            for child in item:
                yield from self._records(child, inherited)
        elif isinstance(item, BadRowError):
            yield item
        elif not isinstance(item, dict):
            yield BadRowError("it is not a record")
        elif records := self._records_from_columns(item):
            for record in records:
                yield inherited | record
        elif not self._is_question(item) and (list_keys := self._question_list_keys(item)):
            fields = _passage_fields(item, list_keys)
            for key in list_keys:
                yield from self._records(item[key], inherited | fields)
        else:
            yield inherited | item

    def _with_keys(self, item: Any) -> Any:
        """Turn a bare chat, or a list [passage, questions], into a record."""
        if is_chat(item):
            return {"messages": item}
        if isinstance(item, list) and item and (isinstance(item[0], str) or _is_flat_list(item[0])):
            for member in item:
                if self._has_questions(member):
                    return {"context": item[0], "questions": member}
        return item

    def _question_keys(self, node: Record) -> list[str]:
        keys = [key for key in node if normalise(key) == self.given_key] or named("question", node)
        # Alone, a longer name may be a whole quiz's, such as "question_set".
        if not keys and named("answer", node):
            return loosely_named("question", node)
        return keys

    def _is_question(self, node: Any) -> bool:
        if not isinstance(node, dict):
            return False
        values = [node[key] for key in self._question_keys(node)]
        if any(map(is_chat, values)):
            return True
        if len(node) < 2:
            return False
        nested = [value for value in values if isinstance(value, dict)]
        values += [record[key] for record in nested for key in named("question", record)]
        has_text = any(isinstance(value, str) for value in values)
        return has_text and not self._question_list_keys(node)

    def _question_list_keys(self, node: Record) -> list[str]:
        """Return the keys that hold lists of questions, unless the node has an answer itself."""
        answers = named("answer", node)
        if named("options", node) or (answers and answers[0] != "answers"):
            return []
        options = named("vague options", node)
        return [
            key for key, value in node.items() if key not in options and self._has_questions(value)
        ]

    def _has_questions(self, node: Any) -> bool:
        """Return whether a node is a list of questions, or of records that hold such lists."""
        if not (isinstance(node, list) and node and isinstance(node[0], dict)):
            return False
        first = node[0]
        has_text = len(first) > 1 and bool(self._question_keys(first))
        return has_text or any(map(self._has_questions, first.values()))

    def _records_from_columns(self, node: Record) -> list[Record]:
        """Transpose a mapping that has a list or a mapping for each column, as pandas writes it."""
        texts: Any = next((node[key] for key in self._question_keys(node)), None)
        rows = _row_keys(texts)
        is_keyed_by_row = isinstance(texts, dict) and not named("question", texts)
        if not rows or not (is_keyed_by_row or _is_flat_list(texts)):
            return []
        columns = {name for name, value in node.items() if _row_keys(value) == rows}
        # Anything else that holds several values would be copied whole into every record.
        if len(columns) < 2 or any(_row_keys(node[name]) for name in node.keys() - columns):
            return []
        check_limit("A record", len(node), MAX_COLUMNS, "keys")
        return [
            {name: value[row] if name in columns else value for name, value in node.items()}
            for row in rows
        ]


def _passage_fields(item: Record, list_keys: list[str]) -> Record:
    """Return the fields beside a list of questions, with the passage under "context"."""
    fields = {key: value for key, value in item.items() if key not in list_keys}
    # The passage may have a name like "text". A quiz's title is no passage.
    passages = [key for key in named("question", fields) if normalise(key) != "title"]
    if passages:
        fields.setdefault("context", fields.pop(passages[0]))
    check_limit("A record", len(fields), MAX_COLUMNS, "keys")
    return fields


def _row_keys(column: Any) -> list[Any]:
    if isinstance(column, list):
        return list(range(len(column)))
    return list(column) if isinstance(column, dict) else []


def _is_flat_list(node: Any) -> bool:
    return isinstance(node, list) and not any(isinstance(item, dict | list) for item in node)
