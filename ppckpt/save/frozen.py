"""Stores a run's frozen weights once. No weight is taken to be unchanged: each save hashes them."""

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import replace

import xxhash

from ppckpt.concurrency import run_jobs
from ppckpt.errors import CheckpointError, CorruptCheckpointError
from ppckpt.formats.paddle_pickle import state_dict_layout
from ppckpt.formats.pickles.encoder import encode
from ppckpt.formats.pickles.indexed import Fingerprint, PickleFile, write_indexed
from ppckpt.projects import layouts
from ppckpt.runs.history import History
from ppckpt.runs.soundness import Verdicts
from ppckpt.save.draft import Draft, Member
from ppckpt.storage import Location
from ppckpt.tensors import Tensor, bytes_of

logger = logging.getLogger("ppckpt")

# Frozen weights that the shared file lacks get a new one if they are this share of all weights.
_WORTH_A_FILE = 0.1


def split_off(
    draft: Draft, directory: Location, history: History, staging: Location
) -> tuple[Draft, Fingerprint | None]:
    """The draft without its unchanged frozen weights, and the file that has them.

    That is one of the run's, or else a new one in `staging`.
    """
    if draft.frozen is None:
        return draft, None
    encoded, meta = draft.members[draft.frozen.suffix]
    weights = dict(zip(draft.frozen.names, encoded.tensors, strict=True))
    hashes = _hashes({key: weights[key] for key in draft.frozen.keys})
    # Such as BatchNorm's statistics, which are frozen to Paddle and change all the same.
    steady = {k: h for k, h in hashes.items() if history.frozen_hashes.get(k, h) == h}
    history.frozen_hashes = hashes

    def size(keys: dict[str, str]) -> int:
        return sum(weights[key].nbytes for key in keys)

    shared, held = _best_file(directory, history.verdicts, hashes, size)
    lacking = {key: digest for key, digest in steady.items() if key not in held}
    if size(lacking) > _WORTH_A_FILE * sum(tensor.nbytes for tensor in weights.values()):
        held |= lacking
        shared = _write(staging, {key: weights[key] for key in held}, held)
    if shared is None or not held:
        return draft, None
    names = draft.frozen.names
    rest = {key: tensor for key, tensor in weights.items() if key not in held}
    value = (
        rest if draft.frozen.by_variable else state_dict_layout(rest, {k: names[k] for k in rest})
    )
    places = [(at, key, names[key]) for at, key in enumerate(names) if key in held]
    member = Member(encode(value, "weights"), meta | {"frozen": places})
    return replace(draft, members=draft.members | {draft.frozen.suffix: member}), shared


def _hashes(weights: dict[str, Tensor]) -> dict[str, str]:
    hashes = dict.fromkeys(weights, "")

    def hash_one(key: str) -> None:
        tensor = weights[key]
        hasher = xxhash.xxh3_128(f"{tensor.dtype}{tensor.shape}".encode())
        for chunk in tensor.chunks():
            hasher.update(bytes_of(chunk))
        hashes[key] = hasher.hexdigest()

    run_jobs([functools.partial(hash_one, key) for key in weights])
    return hashes


def _best_file(
    directory: Location,
    verdicts: Verdicts,
    hashes: dict[str, str],
    size: Callable[[dict[str, str]], int],
) -> tuple[Fingerprint | None, dict[str, str]]:
    """The sound shared file that has the most of these weights, and which it has."""
    candidates, listing = [], directory.list_dir()
    for name in filter(layouts.is_frozen_file, listing):
        with contextlib.suppress(CheckpointError, FileNotFoundError):
            file = PickleFile((directory / name).open())
            stored = file.meta.get("hashes", {})
            held = {key: digest for key, digest in hashes.items() if stored.get(key) == digest}
            if held and file.fingerprint and name == layouts.frozen_file(file.fingerprint.digest):
                candidates.append((name, file, held))
    for name, file, held in sorted(candidates, key=lambda candidate: -size(candidate[2])):
        # Every later checkpoint would lean on it, so a job reads it, and again if it changes.
        try:
            if not verdicts.get(name, [listing[name]]):
                file.verify()
        except CorruptCheckpointError as error:
            logger.warning("The frozen weights are written again. %s", error)
            verdicts.clear()
            continue
        verdicts.set(name, [listing[name]], True)
        return file.fingerprint, held
    return None, {}


def _write(staging: Location, weights: dict[str, Tensor], hashes: dict[str, str]) -> Fingerprint:
    storage, draft = staging.storage, staging / layouts.FROZEN
    encoded, meta = encode(weights, "frozen weights"), {"hashes": hashes}
    storage.make_dirs(staging.path)
    return storage.write(draft.path, lambda out: write_indexed(out, encoded, staging.name, meta))
