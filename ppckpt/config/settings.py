"""The typed, checked view of a config's `Global` section."""

import logging
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ppckpt.config import keys, values
from ppckpt.errors import ConfigError

logger = logging.getLogger("ppckpt")

_DEFAULTS = keys.GlobalKeys()


@dataclass(frozen=True)
class Settings(keys.GlobalKeys):
    """What a config asks of ppckpt.

    Attributes:
        given: The keys that the config set. The others have their defaults.
        config: The whole config, if there was one.
    """

    given: frozenset[str] = field(default=frozenset(), compare=False)
    config: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Settings":
        """Read a whole config or its `Global` section. Other projects' keys pass."""
        section = global_section(config)
        _warn_of_stray_keys(config, section)
        given = _under_main_spellings(read_known_keys(section))
        fields = {name: _as_field(name, value) for name, value in given.items()}
        fields |= _pretrained_sources(given)
        return cls(**fields, given=frozenset(given), config=config)

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "Settings":
        """Check the arguments of a call, each of which has the name of a key."""
        fields = {name: _as_field(name, _read(name, arguments[name], name)) for name in arguments}
        return cls(**fields)

    def updated_by(self, later: "Settings") -> "Settings":
        """These settings, with each key that `later` was given taken from there."""
        changes = {name: getattr(later, name) for name in later.given}
        given = self.given | later.given
        return replace(
            self,
            **changes,
            given=given,
            config=later.config if later.save_model_dir else self.config or later.config,
        )


def global_section(config: object) -> Mapping[str, Any]:
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"A config is a mapping, not {reprlib.repr(config)}. "
            "To read one from a file, call ppckpt.load_config."
        )
    section = config.get("Global", config)
    if not isinstance(section, Mapping | None):
        raise ConfigError(f"Global must hold keys with values, not {reprlib.repr(section)}.")
    return section or {}


def read_known_keys(section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain form of each of our keys in the section, under the spelling it has there."""
    return {
        spelling: None if values.is_unset(value) else _read(spelling, value, f"Global.{spelling}")
        for spelling, value in section.items()
        if spelling in keys.SPELLINGS
    }


def _read(spelling: str, value: Any, name_in_error: str) -> Any:
    try:
        return keys.KEYS[keys.SPELLINGS[spelling]].read(value)
    except values.Expected as expected:
        raise ConfigError(
            f"{name_in_error} is {reprlib.repr(value)}, but it must be {expected}."
        ) from None


def _as_field(name: str, value: Any) -> Any:
    """Turn a key's plain value into the form that `Settings` holds."""
    default = getattr(_DEFAULTS, name)
    if keys.KEYS[name].zero_is_off and not value:
        return default
    if not isinstance(default, tuple):
        return value
    if isinstance(value, bool):  # In the place of patterns, it means all or none.
        return (".*",) if value else ()
    return tuple(item for item in _as_list(value) if item is not None)


def _under_main_spellings(known: Mapping[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for spelling, value in known.items():
        key = keys.SPELLINGS[spelling]
        if value is None:
            continue
        if key in given and given[key] != value:
            raise ConfigError(
                f"Global.{spelt[key]} is {given[key]!r} and Global.{spelling} is {value!r}, "
                "but they are two spellings of one setting. Remove one."
            )
        given[key], spelt[key] = value, spelling
    return given


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _pretrained_sources(given: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Line up the per-source keys with the sources, and drop the places left empty."""
    sources = _as_list(given.get("pretrained_model"))
    used = [place for place, source in enumerate(sources) if source is not None]
    columns = {"pretrained_model": sources}
    for key in (name for name, declared in keys.KEYS.items() if declared.per_source):
        value = given.get(key)
        if not isinstance(value, list) or not value:
            value = [None if value == [] else value] * len(sources)
        if used and len(value) != len(sources):
            raise ConfigError(
                f"Global.{key} has {len(value)} entries and Global.pretrained_model has "
                f"{len(sources)}. Give one for each source, or a single value for all."
            )
        columns[key] = value
    return {key: tuple(column[place] for place in used) for key, column in columns.items()}


def _warn_of_stray_keys(config: Mapping[str, Any], section: Mapping[str, Any]) -> None:
    for key in section:
        if meant := keys.near_miss(key, [*keys.SPELLINGS, "Global"]):
            logger.warning("The config key %r has no effect. Did you mean %r?", key, meant)
    if "Global" not in config:
        return
    for key, value in config.items():
        if key in keys.SPELLINGS and not values.is_unset(value) and section.get(key) != value:
            logger.warning("The config key %r has no effect there. Move it to Global.%s.", key, key)
