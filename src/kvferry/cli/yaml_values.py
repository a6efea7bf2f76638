"""The values of YAML nodes, without the surprises of YAML 1.1. A mistake raises ValueError.

No message shows a value: it may be a key.
"""

import copy
import json
import re

import yaml

BOOLEANS: dict[str, bool] = yaml.SafeLoader.bool_values

_TAGS = "tag:yaml.org,2002:"
_VARIABLE = re.compile(r"\$\{\w+(:?-.*)?\}")
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # To YAML 1.1, 1e-5 is text.
_OCTAL_OR_CLOCK = re.compile(r"[-+]?0\d+|.*:.*")  # To it, 010 is 8 and 1:30 is 90.


def expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    """With each alias counted as what it names. One inside its own anchor is a RecursionError."""
    if id(node) not in known:
        if isinstance(node, yaml.ScalarNode):
            size = len(node.value)
        else:
            is_mapping = isinstance(node, yaml.MappingNode)
            parts = [one for pair in node.value for one in pair] if is_mapping else node.value
            size = sum(expanded_size(one, known) for one in parts)
        known[id(node)] = size + 1
    return known[id(node)]


def merged_pairs(node: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node]]:
    """Its keys and values, after those that `<<` brings in."""
    node = copy.deepcopy(node)  # Changed in place, it would seem to repeat keys at its next use.
    yaml.SafeLoader("").flatten_mapping(node)
    return list(node.value)


def is_empty(node: yaml.Node) -> bool:
    return bool(node.tag == f"{_TAGS}null")


def as_text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("it must be one value, not a list or a mapping")
    if is_empty(node):
        raise ValueError("it has no value")
    # Other tools expand these two. Here a variable's name would become the API key.
    if not node.tag.startswith(_TAGS):
        raise ValueError("tags such as `!env` are not supported; quote text that begins with `!`")
    if _VARIABLE.fullmatch(node.value):
        raise ValueError("variables are not expanded in this file")
    if node.style is None and node.end_mark.line > node.start_mark.line:
        raise ValueError("its value runs on to the next line, which may be indented too far")
    if "\0" in node.value:
        raise ValueError("its value has a NUL character")
    return str(node.value)


def as_texts(node: yaml.Node) -> list[str]:
    if not isinstance(node, yaml.SequenceNode):
        raise ValueError("it must be a list")
    return [as_text(one) for one in node.value]


def as_bool(node: yaml.Node) -> bool:
    if (value := BOOLEANS.get(as_text(node).lower())) is None:
        raise ValueError("it must be true or false")
    return value


def as_json(node: yaml.Node) -> str:
    """A scalar stays as it is, since it may be JSON already."""
    return as_text(node) if isinstance(node, yaml.ScalarNode) else json.dumps(_data(node))


def _data(node: yaml.Node) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_data(one) for one in node.value]
    if isinstance(node, yaml.MappingNode):
        if len({as_text(key) for key, _ in node.value}) < len(node.value):
            raise ValueError("one of its keys is given twice")
        return {as_text(key): _data(value) for key, value in merged_pairs(node)}
    if is_empty(node):
        return None
    kind, text = node.tag.removeprefix(_TAGS), as_text(node)
    if kind == "bool":
        return as_bool(node)
    if kind in ("int", "float"):
        if _OCTAL_OR_CLOCK.fullmatch(text):
            raise ValueError("quote a value such as 010 or 1:30, or write it as a plain number")
        return yaml.SafeLoader("").construct_document(node)
    return float(text) if node.style is None and _EXPONENT.fullmatch(text) else text
