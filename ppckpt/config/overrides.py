"""Applies `-o Section.key=value` overrides to a config."""

import logging
from typing import Any

from ppckpt.config import keys, yaml_reader
from ppckpt.errors import ConfigError, some_of

logger = logging.getLogger("ppckpt")


def apply_override(config: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if override in ("-o", "--opt"):
        raise ConfigError(f"Overrides have the form Section.key=value here. Leave {override} out.")
    steps = [step.strip() for step in dotted.split(".")]
    if not equals or not all(steps) or len(steps) > yaml_reader.MAX_DEPTH:
        raise ConfigError(
            f"The override {override!r} is not of the form Section.key=value. "
            "Put no spaces around '=', and quote a value that has spaces."
        )
    # A config with no Global section keeps those keys at its top.
    in_global = steps[0] == "Global"
    if in_global and "Global" not in config and any(key in keys.SPELLINGS for key in config):
        steps = steps[1:] or steps
    global_depth = 1 if steps[0] == "Global" else 0
    is_global = len(steps) > global_depth and (in_global or "Global" not in config)
    global_key = steps[global_depth] if is_global else None
    _refuse_misspelling(config, steps, global_key, override)

    value = _parse(text.strip(), f"The override {override!r}", keys.holds_text(global_key))
    holder: Any = config
    for step in steps[:-1]:
        slot = _slot(holder, step, override)
        if isinstance(holder, dict) and holder.get(slot) is None:
            holder[slot] = {}
        holder = holder[slot]
    holder[_slot(holder, steps[-1], override)] = value
    if global_key and len(steps) == global_depth + 1:
        # The file may spell this key another way, and must not win over the override.
        holder.update({other: value for other in keys.spellings_of(global_key) if other in holder})


def _refuse_misspelling(
    config: dict[str, Any], steps: list[str], global_key: str | None, override: str
) -> None:
    """A lost resume or pretrained path costs a whole run, so here a near miss is an error."""
    section = config.get("Global", config)
    section = section if isinstance(section, dict) else {}
    meant = None
    if global_key is not None:
        if global_key not in section and (key := keys.near_miss(global_key, keys.SPELLINGS)):
            meant = f"Global.{key}"
    elif steps[0] not in config:
        if steps[0] in keys.SPELLINGS or steps[0] in section:
            meant = ".".join(["Global", *steps])
        elif key := keys.near_miss(steps[0], keys.SPELLINGS):
            meant = f"Global.{key}"
        elif keys.near_miss(steps[0], ["Global"]):
            meant = ".".join(["Global", *steps[1:]])
    if meant:
        raise ConfigError(f"The override {override!r} would have no effect. Did you mean {meant}?")


def _slot(holder: object, step: str, override: str) -> str | int:
    """Return the key or the index that `step` names in `holder`."""
    index = int(step) if step.removeprefix("-").isdecimal() and len(step) < 10 else None
    if isinstance(holder, dict):
        if index is not None and index in holder:
            return index
        if step not in keys.SPELLINGS and (meant := keys.near_miss(step, holder)):
            logger.warning("The override %r adds a new key. Did you mean %r?", override, meant)
        return step
    if not isinstance(holder, list):
        raise ConfigError(
            f"The override {override!r} looks for {step!r} inside the single value {holder!r}."
        )
    if index is None or not -len(holder) <= index < len(holder):
        raise ConfigError(
            f"The override {override!r} has {step!r} where a list needs an index. "
            f"Its indices are: {some_of(range(len(holder))) or 'none'}."
        )
    return index


def _parse(text: str, source: str, as_text: bool) -> Any:
    if text == "None":
        return None
    if text.startswith("(") and text.endswith(")") and "," in text:
        text = f"[{text[1:-1]}]"  # PaddleClas users write Python's tuples.
    if text.startswith(("[", "{", "'", '"')):
        return yaml_reader.read_text(text, source, as_text=as_text)
    return text if as_text else yaml_reader.read_scalar(text, source)
