"""Reads YAML into plain values, within limits, and runs nothing from it."""

import json
import logging
import re
from typing import Any

import yaml

from ppckpt.config import keys
from ppckpt.errors import ConfigError

logger = logging.getLogger("ppckpt")

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # With every alias written out.
MAX_NUMBER_LENGTH = 200  # Converting a longer one takes quadratic time.

_TAG = "tag:yaml.org,2002:"
_UNREADABLE = "\ufffd"
_LOOKALIKES = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "Replace the no-break space near there with a plain one.",
    "\u3000": "Replace the full-width space near there with a plain one.",
    "\uff1a": "Replace the full-width colon near there with ': '.",
}


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # The scanner runs ahead of the composer, in time that is quadratic in the open brackets.
        if self.flow_level > MAX_DEPTH:
            raise _too_deep()
        super().fetch_flow_collection_start(token_class)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _too_deep()
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


# YAML 1.1 takes 1e-8 and 1.0e8 for text: it wants both a dot and a signed exponent.
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
# yaml.dump marks tuples like this, and PaddleOCR dumps its config into each run directory.
_Loader.add_constructor(_TAG + "python/tuple", _Loader.yaml_constructors[_TAG + "seq"])


def read_document(data: bytes, source: str) -> Any:
    """Parse a config file's bytes. `source` names them in messages."""
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{source} is over {MAX_BYTES >> 20} MiB. Is it really a config?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # In GBK or a Windows code page, only ASCII is certain. That is enough if the rest is
        # in comments, and _check_nodes refuses it anywhere else.
        text = data.decode("ascii", errors="replace")
    return read_text(text, source)


def read_text(text: str, source: str, *, as_text: bool = False) -> Any:
    """Parse YAML. With `as_text`, what looks like a number or a date stays as it was typed."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, source)
        root = _as_text(root) if as_text else _with_text_keys_as_typed(root)
        return _unshared(loader.construct_document(root))
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        hint = _hint(text, error.problem_mark.line) if error.problem_mark else ""
        if "escape" in (error.problem or ""):
            hint += " Write a Windows path with forward slashes, or in single quotes."
        raise ConfigError(f"{source}{place} is not plain YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as e:
        # PyYAML lets built-in errors through for the likes of `2024-13-45` and `!!bool maybe`.
        raise ConfigError(f"{source} cannot be read: {' '.join(str(e).split())}") from None


def read_scalar(text: str, source: str) -> Any:
    """Read a number, a flag or null as YAML would. All else is text, `a: b` and `a #b` too."""
    tag = _Loader("").resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    is_typed = tag.removeprefix(_TAG) in ("int", "float", "bool", "null") and ":" not in text
    return read_text(text, source) if is_typed else text


def _hint(text: str, line: int) -> str:
    """Name a character that looks right in an editor, on the faulty line or just above it."""
    nearby = "".join(text.splitlines()[max(line - 1, 0) : line + 1])
    return "".join(f" {advice}" for character, advice in _LOOKALIKES.items() if character in nearby)


def _too_deep() -> ConfigError:
    return ConfigError(f"it nests more than {MAX_DEPTH} levels deep, or an alias holds itself.")


def _check_nodes(root: yaml.Node, source: str) -> None:
    """Walk the document as if each alias were written out, and stop at the first limit."""
    pending = [(root, 1)]
    found = 1
    mappings_seen = set()
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(node, yaml.ScalarNode):
            _check_scalar(node)
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            if node not in mappings_seen:
                mappings_seen.add(node)
                _warn_of_repeated_keys(node, source)
        elif isinstance(node, yaml.SequenceNode) and node.flow_style:
            _warn_of_wide_commas(node, source)
        found += len(children)
        if found > MAX_VALUES:
            raise ConfigError(f"with its aliases written out it has over {MAX_VALUES:,} values.")
        pending += [(child, depth + 1) for child in children]


def _warn_of_wide_commas(node: yaml.Node, source: str) -> None:
    for item in node.value:
        is_unquoted = isinstance(item, yaml.ScalarNode) and not item.style
        if is_unquoted and "\uff0c" in item.value.strip("\uff0c"):
            logger.warning(
                "%s: %r is one item of its list, since a full-width comma separates nothing. "
                "Write ',' in its place, or put the item in quotes.",
                source,
                item.value,
            )


def _check_scalar(node: yaml.ScalarNode) -> None:
    line = node.start_mark.line + 1
    if _UNREADABLE in node.value:
        raise ConfigError(
            f"line {line} is not UTF-8 (it may be GBK or a Windows encoding). Save it as UTF-8."
        )
    if node.tag in (_TAG + "int", _TAG + "float") and len(node.value) > MAX_NUMBER_LENGTH:
        raise ConfigError(f"line {line} has a number of over {MAX_NUMBER_LENGTH} characters.")


def _warn_of_repeated_keys(mapping: yaml.MappingNode, source: str) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                line = key.start_mark.line + 1
                logger.warning("%s, line %d repeats %r; the last wins.", source, line, key.value)
            seen.add(key.value)


def _with_text_keys_as_typed(node: yaml.Node) -> yaml.Node:
    if not isinstance(node, yaml.MappingNode):
        return node
    pairs = []
    for key, value in node.value:
        if key.value == "Global":
            value = _with_text_keys_as_typed(value)
        pairs.append((key, _as_text(value) if keys.holds_text(key.value) else value))
    return yaml.MappingNode(node.tag, pairs, node.start_mark)


def _as_text(node: yaml.Node) -> yaml.Node:
    """Return a copy, since an alias elsewhere may want the same node as a number."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_as_text(item) for item in node.value], node.start_mark)
    if node.tag.removeprefix(_TAG) in ("int", "float", "timestamp"):
        return yaml.ScalarNode(_TAG + "str", node.value, node.start_mark)
    return node


def _unshared(value: Any) -> Any:
    """Give each alias its own copy, so that an override changes only the place that it names."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unshared(item) for item in value]
    return value
