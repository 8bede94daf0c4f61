"""JSON Schemas: one inferred from answers, a user's own, and the fields that either names."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import Any

from mlx_stable.core.errors import InputError
from mlx_stable.core.options import StrPath
from mlx_stable.tasks.json_values import WHOLE

Schema = dict[str, Any]

_TYPES = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}
_MOST_KEYS = 200
_MOST_SEEN_ONCE = 0.2
"""Where this share of the objects has a key of its own, the keys are data, and a new one must be readable."""
_LEAST_FOR_A_PATTERN = 8
"""Fewer distinct values than this could share a pattern by chance."""
_RUN = re.compile(r"([0-9]+)|([A-Z]+)|([a-z]+)|([ -~])|.", re.S)
_CLASSES = ("[0-9]", "[A-Z]", "[a-z]")
_DECIMAL = re.compile(r"-?[0-9]+([.,][0-9]+)")
_DEEPEST = 16


def infer(values: Sequence[Any]) -> Schema:
    """A schema that all of `values` fit. It never lists values, since a new one must still be readable."""
    by_type = defaultdict(list)
    for value in values:
        by_type[_TYPES.get(type(value), "null")].append(value)
    if by_type.keys() <= {"null"}:
        return {}
    if "number" in by_type:
        by_type.pop("integer", None)
    names = [name for name in (*_TYPES.values(), "null") if name in by_type]
    schema: Schema = {"type": names if len(names) > 1 else names[0]}
    if pattern := _shared_pattern(set(by_type["string"])):
        schema["pattern"] = pattern
    if items := infer([item for own in by_type["array"] for item in own]):
        schema["items"] = items
    return schema | _properties(by_type["object"])


def _properties(objects: list[dict[str, Any]]) -> Schema:
    if not (counts := Counter(key for one in objects for key in one)):
        return {}
    seen_once = list(counts.values()).count(1) if len(objects) > 1 else 0
    are_data = len(counts) > _MOST_KEYS or seen_once > max(_MOST_SEEN_ONCE * len(objects), 2)
    if are_data or (keys := _common_order(objects)) is None:
        return {"additionalProperties": infer([value for one in objects for value in one.values()]) or True}
    return {
        "properties": {key: infer([one[key] for one in objects if key in one]) for key in keys},
        "required": [key for key in keys if counts[key] == len(objects)],
        "additionalProperties": False,
    }


def _common_order(objects: list[dict[str, Any]]) -> list[str] | None:
    """An order of all keys that every object follows, if there is one."""
    order = TopologicalSorter[str]({key: () for one in objects for key in one})
    for earlier, later in dict.fromkeys(pair for one in objects for pair in pairwise(one)):
        order.add(later, earlier)
    try:
        return list(order.static_order())
    except CycleError:
        return None


def _shared_pattern(texts: set[str]) -> str | None:
    """The pattern of amounts, dates, times and codes. Words and other free text have none."""
    if len(texts) < _LEAST_FOR_A_PATTERN:
        return None
    endings = {(found[1][0], len(found[1]) - 1) if (found := _DECIMAL.fullmatch(t)) else None for t in texts}
    if len(endings) == 1 and (ending := endings.pop()):
        return f"^-?[0-9]+{_escaped(ending[0])}[0-9]{{{ending[1]}}}$"
    skeleton, rows = None, []
    for text in texts:
        runs = list(_RUN.finditer(text))
        if not all(run.lastindex for run in runs):
            return None
        own = [_escaped(run[4]) if run[4] else _CLASSES[(run.lastindex or 0) - 1] for run in runs]
        if own != (skeleton := own if skeleton is None else skeleton):
            return None
        rows.append([run[0] for run in runs])
    return _with_lengths(skeleton, rows) if skeleton and _CLASSES[0] in skeleton else None


def _with_lengths(skeleton: list[str], rows: list[list[str]]) -> str | None:
    """A number that may be a count or an amount keeps a free length: the next one may be larger."""
    digits, pieces = _CLASSES[0], []
    for place, (kind, runs) in enumerate(zip(skeleton, zip(*rows, strict=True), strict=True)):
        is_even = len(set(map(len, runs))) == 1
        may_grow = place == skeleton.index(digits) and skeleton.count(digits) < 3
        if kind == digits and (not is_even or (may_grow and not any(run[0] == "0" != run for run in runs))):
            pieces.append(f"{kind}+")
        elif is_even:
            pieces.append(kind + f"{{{len(runs[0])}}}" * (len(runs[0]) > 1))
        else:
            return None
    return f"^{''.join(pieces)}$"


def _escaped(mark: str) -> str:
    """`re.escape` also escapes marks that JSON Schema's regular expressions forbid escaping."""
    return "\\" * (mark in r"\^$.|?*+()[]{}") + mark


def read(path: StrPath) -> Schema:
    try:
        schema = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"--schema {path} cannot be read ({error.strerror}). Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"--schema {path} is not valid JSON ({error}). Mend it there.") from error
    if not (isinstance(schema, dict) and _resolved(schema, schema).get("type") in ("object", "array")):
        raise InputError(
            f"--schema {path} is no JSON Schema of an object or a list. It should look like "
            '{"type": "object", "properties": {"shop": {"type": "string"}}, "required": ["shop"]}.'
        )
    return schema


def fields_of(schema: Schema) -> dict[str, tuple[str, ...]]:
    """The paths that a schema names. A list of objects maps to its items' paths, and any other to none."""

    def leaves(node: Any, path: tuple[str, ...]) -> dict[str, Schema]:
        properties = (node := _resolved(node, schema)).get("properties")
        if not (properties and isinstance(properties, dict)) or len(path) == _DEEPEST:
            return {".".join(path): node}
        return {
            name: leaf for key, own in properties.items() for name, leaf in leaves(own, (*path, key)).items()
        }

    found = {
        path: tuple(filter(None, leaves(node.get("items"), ()))) for path, node in leaves(schema, ()).items()
    }
    if "" in found:
        return {WHOLE: found[""]} if _resolved(schema, schema).get("type") == "array" else {}
    return found


def _resolved(node: Any, root: Schema) -> Schema:
    """The schema behind a local `$ref`, or behind a choice between one schema and null."""
    for _ in range(_DEEPEST):
        if not isinstance(node, dict):
            return {}
        choices = node.get("anyOf") or node.get("oneOf")
        others = [one for one in choices if one != {"type": "null"}] if isinstance(choices, list) else []
        if isinstance(reference := node.get("$ref"), str):
            node = root
            for key in reference.split("/")[1:]:
                node = node.get(key) if isinstance(node, dict) else None
        elif len(others) == 1:
            node = others[0]
        else:
            return node
    return {}
