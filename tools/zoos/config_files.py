"""Reads, edits and writes the suites' YAML files without importing the suites."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

Config = dict[str, Any]


class _Tagged(dict[str, Any]):
    """A mapping with one of PaddleDetection's tags, such as `!CosineDecay`."""

    tag: str


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


def _load_tagged(loader: _Loader, name: str, node: Any) -> _Tagged:
    mapping = _Tagged(loader.construct_mapping(node, deep=True))  # type: ignore[arg-type]
    mapping.tag = f"!{name}"
    return mapping


_Loader.add_multi_constructor("!", _load_tagged)
_Dumper.add_representer(_Tagged, lambda dumper, value: dumper.represent_mapping(value.tag, value))


def read(path: Path) -> Config:
    """Read a config, merged over the files that it inherits from."""
    own = yaml.load(path.read_text(encoding="utf-8"), _Loader)
    bases = own.pop("_BASE_", None) or own.pop("_base_", [])
    config: Config = {}
    for base in [bases] if isinstance(bases, str) else bases:
        config = _merge(config, read(path.parent / base))
    return _merge(config, own)


def _merge(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)) or isinstance(own, _Tagged):
        return own
    if not own.pop("_inherited_", True):  # PaddleSeg's way to replace a section.
        return own
    return base | {key: _merge(base.get(key), value) for key, value in own.items()}


def write(config: Config, path: Path) -> None:
    path.write_text(yaml.dump(config, Dumper=_Dumper, sort_keys=False), encoding="utf-8")


def mappings_in(node: Any) -> Iterator[Config]:
    """Yield every mapping in a config, at any depth."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from mappings_in(child)


def replace_everywhere(node: Any, values: Config) -> None:
    """Give these keys these values wherever they occur."""
    for mapping in mappings_in(node):
        mapping.update({key: value for key, value in values.items() if key in mapping})


def change(config: Config, path: str, value: Any) -> None:
    """Set a dotted path, such as `Arch.models.0.name`. `*.key` sets that key wherever it occurs."""
    if path.startswith("*."):
        if not any(path[2:] in mapping for mapping in mappings_in(config)):
            raise KeyError(f"The config has no key {path[2:]}")
        replace_everywhere(config, {path[2:]: value})
        return
    steps: list[Any] = [int(part) if part.isdigit() else part for part in path.split(".")]
    *parents, last = steps
    node: Any = config
    for parent in parents:
        node = node[parent] if isinstance(node, list) else node.setdefault(parent, {})
    node[last] = value
