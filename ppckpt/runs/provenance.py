"""What made a checkpoint: the config, the command, the versions, the ranks and the git commit."""

import contextlib
import functools
import json
import logging
import numbers
import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from ppckpt.errors import some_of

logger = logging.getLogger("ppckpt")

_MAX_DEPTH, _MAX_ITEMS, _MAX_CHARS = 12, 500, 2000
_MAX_LISTED_CHANGES = 20
_ASK_FOR_A_RESUME = ("checkpoints", "auto_resume")  # So a change in them is no news.
_UNSET = "unset"

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|webhook|cookie|connection_string"
    r"|(^|_)(pwd|pass|ak|sk|auth|authorization|bearer|signature|sas|dsn|env|environ|environment)$"
    r"|(api|access|account|app|auth|customer|encryption|license|private|session|sse|wandb)_?key"
    r"|^key$"
)
# A language model's config has many other tokens.
_TOKEN_NAME = re.compile(r"(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$")
_CHECKSUM_NAME = re.compile(r"sha\d*$|md5|hash|checksum|commit|revision")

_URL_USER = re.compile(r"(?<=://)(?:[^\s/:@]+:(?!\d+/)\S*@|[^\s/]*@)")
_URL_QUERY = re.compile(r"(://[^\s?#]*[?#])\S+")
_KNOWN_SECRET = re.compile(
    r"\b(?:(?:AKIA|ASIA|ALTAK|LTAI|AKID|AIza)[\w-]{12,}"
    r"|(?:hf|gh[opsur]|github_pat)_\w{16,}"
    r"|(?:sk|glpat|xox[abprs])-[\w-]{16,}"
    r"|eyJ[\w-]+\.[\w-]+\.[\w-]*"
    r"|Bearer \S+|bce-v3/\S+)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*"
)
_RANDOM_TEXT = re.compile(
    r"[0-9a-f]{32,}|(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9][A-Za-z0-9+/]{31,}=*"
)
# As in `password=x`, `{secret: x}`, `"token": "x"` and `--token x`.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?:([\w.-]+)["']?\s*(?:=|:(?!//))\s*|(--?[\w.-]+)["',]*\s+(?!--))"""
)
_SHORTEST_SECRET = 8


def describe(config: Mapping[str, Any] | None, world_size: int) -> str:
    """Describe this job, without its secrets. The result is JSON, which costs a save nothing."""
    process, secrets = _this_process()
    stored = None if config is None else _storable(config, secrets)
    return json.dumps({**process, "ranks": world_size, "config": stored})


def read(stored: object) -> dict[str, Any] | None:
    """Read what `describe` gave. Return None for a checkpoint that does not say what made it."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(stored, str) and isinstance(made_by := json.loads(stored), dict):
            return made_by
    return None


def log_changes(saved: object, current: str) -> list[str]:
    """Log how the config differs from the one that saved a checkpoint, and return those keys."""
    before, now = ((read(each) or {}).get("config") for each in (saved, current))
    if before is None or now is None:
        return []
    changed = changed_values(before, now)
    changes = [
        f"{key} was {old} and is now {new}"
        for key, (old, new) in changed.items()
        if key.removeprefix("Global.") not in _ASK_FOR_A_RESUME
    ]
    if changes:
        listed = some_of(changes, _MAX_LISTED_CHANGES, "; ")
        logger.info("The config has changed since the checkpoint was saved: %s.", listed)
    return list(changed)


def changed_values(before: Any, now: Any) -> dict[str, tuple[str, str]]:
    """Return both values, as JSON, of each dotted key in which two stored configs differ."""
    old, new = flattened(before), flattened(now)
    return {
        key: (_as_text(old, key), _as_text(new, key))
        for key in old | new
        if old.get(key) != new.get(key) and _as_text(old, key) != _as_text(new, key)
    }


def flattened(value: Any, path: str = "") -> dict[str, Any]:
    """Give each value of a stored config a dotted key. A list of plain values is one value."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    found: dict[str, Any] = {}
    for key, item in value.items():
        found |= flattened(item, f"{path}.{key}" if path else str(key))
    return found


def _as_text(values: dict[str, Any], key: str) -> str:
    return _UNSET if values.get(key) is None else json.dumps(values[key], ensure_ascii=False)


@functools.cache
def _this_process() -> tuple[dict[str, Any], list[str]]:
    """Return the facts that last as long as the process, and the secrets to keep out."""
    secrets = secrets_in_environment()
    versions = {
        name: getattr(sys.modules.get(name), "__version__", None) for name in ("paddle", "ppckpt")
    }
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own_script = script and "site-packages" not in script
    facts = {
        "command": [_shortened(word) for word in redact_command(sys.argv, secrets)],
        "versions": versions | {"python": platform.python_version()},
        "git_commit": git_commit(os.path.dirname(script) if script and is_own_script else ""),
    }
    return facts, secrets


def _storable(value: Any, secrets: Sequence[str], key: str = "", depth: int = 0) -> Any:
    """Turn a config's value into JSON's types. Any other object is stored as its class's name."""
    if value is os.environ or names_a_secret(key, value):
        return HIDDEN
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return _shortened(redact(str(value), secrets, key))
    if not isinstance(value, Mapping | list | tuple) or depth == _MAX_DEPTH:
        return f"<{type(value).__name__}>"
    if len(value) > _MAX_ITEMS:
        return f"<{type(value).__name__} of {len(value)}>"
    if not isinstance(value, Mapping):
        # A list may be a command, in which a flag names the item after it.
        keys = [_flag_in(item) or key for item in [None, *value]]
        return [_storable(item, secrets, name, depth + 1) for name, item in zip(keys, value)]
    return {
        redact(str(name), secrets): _storable(item, secrets, str(name), depth + 1)
        for name, item in value.items()
    }


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARS:
        return text
    return f"{text[:_MAX_CHARS]}... ({xxhash.xxh32_hexdigest(ascii(text).encode())})"


def git_commit(folder: str) -> str | None:
    """Return the commit that is checked out in a folder, or in one above it.

    It reads git's files, since a container often has no git, or one that distrusts the folder.
    """
    with contextlib.suppress(OSError, ValueError, StopIteration):
        start = Path(folder).resolve()
        git = next(each / ".git" for each in (start, *start.parents) if (each / ".git").exists())
        if git.is_file():  # A worktree or a submodule.
            git = git.parent / git.read_text().removeprefix("gitdir:").strip()
        head = (git / "HEAD").read_text().strip()
        if not head.startswith("ref:"):
            return head
        branch = head.removeprefix("ref:").strip()
        if (git / "commondir").exists():
            git /= (git / "commondir").read_text().strip()
        if (git / branch).exists():
            return (git / branch).read_text().strip()
        packed = (line.partition(" ") for line in (git / "packed-refs").read_text().splitlines())
        return next(commit for commit, _, name in packed if name == branch)
    return None


def names_a_secret(name: str, value: object = "") -> bool:
    """Say whether a key, a flag or a variable of this name is for a secret."""
    if value is None or isinstance(value, bool):
        return False
    words = _as_words(name)
    return bool(
        _SECRET_NAME.search(words) or (isinstance(value, str) and _TOKEN_NAME.search(words))
    )


def secrets_in_environment() -> list[str]:
    """List the values that a shell may have put into a command or a config under another name."""
    values = (
        value
        for name, value in os.environ.items()
        if names_a_secret(name) and not name.endswith(("PWD", "ENV"))
    )
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def redact(text: str, known: Sequence[str], name: str = "") -> str:
    """Hide the secrets in the value of a key. `known` has texts that are secret anywhere."""
    if _RANDOM_TEXT.fullmatch(text) and not _CHECKSUM_NAME.search(_as_words(name)):
        return HIDDEN
    for secret in known:
        text = text.replace(secret, HIDDEN)
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub("", text))
    text = _KNOWN_SECRET.sub(HIDDEN, text)
    for assignment in _ASSIGNMENT.finditer(text):
        key, rest = assignment[1] or assignment[2], text[assignment.end() :]
        is_random = _RANDOM_TEXT.fullmatch(rest) and not _CHECKSUM_NAME.search(_as_words(key))
        if names_a_secret(key) or is_random:
            return text[: assignment.end()] + HIDDEN  # Nothing tells where the value ends.
    return text


def redact_command(words: Sequence[str], known: Sequence[str]) -> list[str]:
    redacted = []
    for previous, word in zip(["", *words], words):
        flag = _flag_in(previous)
        is_secret = flag and names_a_secret(flag) and not word.startswith("--")
        redacted.append(HIDDEN if is_secret else redact(word, known, flag))
    return redacted


def _flag_in(word: object) -> str:
    """Return the word if it is a flag whose value comes next, and else an empty string."""
    return word if isinstance(word, str) and word.startswith("-") and "=" not in word else ""


def _as_words(name: str) -> str:
    """Spell the last part of `Global.apiKey` or `--api-key` as `api_key`."""
    last = name.rpartition(".")[2].lstrip("-")
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", last).lower()
