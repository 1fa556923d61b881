"""The `Global` keys that ppckpt reads, each declared once, and near misses of their names."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ppckpt.concurrency import RANK_TIMEOUT
from ppckpt.config import values
from ppckpt.config.values import one_of, one_or_list


@dataclass(frozen=True)
class Key:
    """How one key is written in a config.

    Attributes:
        read: Checks a value, and returns its plain form.
        spellings: Other projects' names for the key.
        is_text: YAML must not turn its value, such as a folder named 1.10 or 007, into a number.
        zero_is_off: 0 means the same as leaving the key out.
        per_source: It takes one value for each entry of `pretrained_model`, or one for all.
        for_pretrained: It says how pretrained weights are loaded.
        flag: If `ppckpt run` has a flag for the key, that flag's help.
    """

    read: values.Reader
    spellings: tuple[str, ...] = ()
    is_text: bool = False
    zero_is_off: bool = False
    per_source: bool = False
    for_pretrained: bool = False
    flag: str | None = None


def _key(default: Any, read: values.Reader, **how: Any) -> Any:
    metadata = {"key": Key(read, **how)}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def _per_source(read: values.Reader, **how: Any) -> Any:
    return _key((), one_or_list(read), per_source=True, for_pretrained=True, **how)


def _optional_number(read: values.Reader, **how: Any) -> Any:
    return _key(None, read, zero_is_off=True, **how)


@dataclass(frozen=True)
class GlobalKeys:
    """Each key with its type and default. docs/config.md says what they mean."""

    checkpoints: str | None = _key(None, values.path, is_text=True)
    auto_resume: bool = _key(False, values.flag, flag="go on from the run's newest checkpoint")
    lr_on_resume: str = _key("saved", one_of("saved", "config", "restart"))
    fresh_state: tuple[Any, ...] = _key((), values.flag_or_patterns)
    allow_classes: tuple[str, ...] = _key((), one_or_list(values.class_name))

    pretrained_model: tuple[str, ...] = _key(
        (), one_or_list(values.path), spellings=("pretrain_weights",), is_text=True
    )
    load_static_weights: tuple[bool | None, ...] = _per_source(values.flag)
    pretrained_into: tuple[str | None, ...] = _per_source(values.name, is_text=True)
    pretrained_sha256: tuple[str | None, ...] = _per_source(values.sha256, is_text=True)
    pretrained_framework: tuple[str | None, ...] = _per_source(one_of("paddle", "torch"))
    pretrained_extra: str | None = _key(None, values.name, for_pretrained=True)
    pretrained_strict: bool = _key(False, values.flag, for_pretrained=True)
    ignore_params: tuple[str, ...] = _key(
        (),
        one_or_list(values.pattern),
        spellings=("finetune_exclude_pretrained_params",),
        is_text=True,
        for_pretrained=True,
    )
    rename_params: Mapping[str, str] = _key({}, values.renames, for_pretrained=True)
    pretrained_qkv_groups: int | None = _optional_number(values.count, for_pretrained=True)
    pretrained_labels: str | tuple[str, ...] | None = _key(
        None, values.labels, is_text=True, for_pretrained=True
    )
    labels: str | tuple[str, ...] | None = _key(None, values.labels, is_text=True)

    save_model_dir: str | None = _key(None, values.path, spellings=("output_dir",), is_text=True)
    mirror_dir: str | None = _key(None, values.path, is_text=True)
    mirror_timeout: float = _key(600.0, values.seconds)
    save_epoch_step: int | None = _optional_number(values.count, spellings=("save_interval",))
    save_batch_step: int | None = _optional_number(values.count, flag="save every N steps")
    save_seconds: float | None = _optional_number(values.seconds, flag="save every N seconds")
    async_save: bool = _key(False, values.flag, flag="write checkpoints in the background")
    snapshot: Literal["host", "device"] = _key("host", one_of("host", "device"))
    save_frozen: Literal["always", "once"] = _key("always", one_of("always", "once"))
    check_finite: bool = _key(
        False, values.flag, flag="refuse to save weights that are NaN or infinite"
    )
    rank_timeout: float = _key(RANK_TIMEOUT, values.seconds, zero_is_off=True)

    keep_checkpoint_max: int | None = _optional_number(
        values.count, flag="keep the newest N checkpoints"
    )
    keep_best: int = _key(0, values.count)
    keep_every: int | None = _optional_number(values.count)
    keep_hours: float | None = _optional_number(values.hours)
    main_indicator: str | None = _key(None, values.name, is_text=True)
    main_indicator_mode: Literal["max", "min"] | None = _key(None, one_of("max", "min"))

    epoch_num: int | None = _key(None, values.count, spellings=("epochs",))
    seed: int | None = _key(None, values.count)
    use_visualdl: bool = _key(False, values.flag)


KEYS: dict[str, Key] = {f.name: f.metadata["key"] for f in dataclasses.fields(GlobalKeys)}

# Every accepted spelling, and the key that it stands for.
SPELLINGS: dict[str, str] = {
    spelling: name for name, key in KEYS.items() for spelling in (name, *key.spellings)
}

# Above the likeness of other projects' keys to ours (eval_batch_step, save_batch_step: 0.8).
_NEAR_MISS_LIKENESS = 0.84
_LONGEST_KEY = 100
_ARGUMENT_NAMES = {"mirror": "mirror_dir"}  # `Checkpointer` has another name for these keys.


def holds_text(spelling: object) -> bool:
    return isinstance(spelling, str) and spelling in SPELLINGS and KEYS[SPELLINGS[spelling]].is_text


def spellings_of(spelling: str) -> list[str]:
    """Return every spelling of the same key, or nothing for a key that is not ours."""
    return [other for other, key in SPELLINGS.items() if key == SPELLINGS.get(spelling)]


def near_miss(key: object, known: Iterable[object]) -> str | None:
    """Return the known key that `key` is probably a misspelling of."""
    names = [name for name in known if isinstance(name, str)]
    if not isinstance(key, str) or key in names or len(key) > _LONGEST_KEY:
        return None
    by_lower_case = {name.lower(): name for name in names}
    typed = key.strip().lower().replace("-", "_")
    close = difflib.get_close_matches(typed, by_lower_case, n=1, cutoff=_NEAR_MISS_LIKENESS)
    # Two swapped letters leave a short key too unlike its original for difflib.
    swapped = (typed[:n] + typed[n + 1] + typed[n] + typed[n + 2 :] for n in range(len(typed) - 1))
    close = close or [name for name in swapped if name in by_lower_case]
    if _ARGUMENT_NAMES.get(typed) in by_lower_case:
        close = [_ARGUMENT_NAMES[typed]]
    return by_lower_case[close[0]] if close else None
