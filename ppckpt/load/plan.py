"""What a load will do. It is checked and verified as a whole before anything changes."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ppckpt.concurrency import signals_deferred
from ppckpt.errors import MismatchError, some_of
from ppckpt.formats.paddle_pickle import is_tagged
from ppckpt.runtime.devices import write_into
from ppckpt.runtime.live import LiveTensor, dygraph, is_paddle_tensor, to_paddle
from ppckpt.runtime.model import Model, own_state_dict
from ppckpt.runtime.optimizers import Optimizer
from ppckpt.runtime.state import State
from ppckpt.tensors import Shape, Tensor, check_unchanged, cut, reshaped, same_dtype, verify, whole
from ppckpt.tensors.casts import as_numbers, cast, is_float
from ppckpt.tensors.generated_names import MASTER_SLOT
from ppckpt.tensors.pieces import StoredPieces
from ppckpt.tensors.trees import leaves, map_leaves, tensors_in

logger = logging.getLogger("ppckpt")

FINE_TUNE = (
    "To fine-tune from it, set Global.pretrained_model instead of Global.checkpoints, and name a "
    "new Global.save_model_dir."
)


class Misfit(NamedTuple):
    """Why a stored tensor does not fit: the two shapes, or else the two types, as text."""

    in_file: str
    in_model: str


class _Tie(NamedTuple):
    """Two keys of one tied weight, each with what the file holds for it."""

    first_key: str
    first: Tensor
    second_key: str
    second: Tensor


class _OwnLoad(NamedTuple):
    """A call of the user's own `set_state_dict`, and the call that takes it back."""

    name: str
    load: Callable[[], object]
    undo: Callable[[], object]


def fitted(stored: Tensor, live: LiveTensor, key: str, *, casts: bool = False) -> Tensor | Misfit:
    """This rank's part of a stored tensor, in the live one's type. Nothing is read."""
    wanted, share = live.whole_shape, live.share
    layout_in_file = getattr(stored, "fixed_layout", None)
    layout_here = share.fixed_layout if share else None
    if layout_in_file != layout_here:
        return Misfit(_with_layout(stored.shape, layout_in_file), _with_layout(wanted, layout_here))
    # Older releases stored the padding of a flat slot that every rank held whole.
    is_flat_and_whole = share and share.region.flat and share.region.held_shape == wanted
    if is_flat_and_whole and stored.shape == live.shape and not isinstance(stored, StoredPieces):
        stored = cut(stored, whole(wanted))
    if stored.shape != wanted:
        if {stored.shape, wanted} != {(), (1,)}:
            return Misfit(str(list(stored.shape)), str(list(wanted)))
        stored = reshaped(stored, wanted)  # Before 2.5, Paddle had no 0-d tensors.
    part = share.read_from(stored, live.shape) if share else stored
    if stored.dtype == live.dtype or same_dtype(stored.dtype, live.dtype):
        return part
    # Integers in the place of floats are quantised, and mean nothing without their scales.
    can_cast = casts and is_float(stored.dtype) == is_float(live.dtype)
    if can_cast or stored.dtype == live.saved_dtype:
        return cast(part, live.dtype, key)
    return Misfit(stored.dtype, live.dtype)


def _with_layout(shape: Shape, fixed_layout: str | None) -> str:
    form = f"{fixed_layout}, which fits no other layout" if fixed_layout else "whole"
    return f"{list(shape)} ({form})"


@dataclass
class Plan:
    """A load of `path`. Planners fill it, `verify` reads what it needs, and `apply` writes."""

    path: str
    copies: dict[LiveTensor, Tensor] = field(default_factory=dict)
    actions: list[Callable[[], object]] = field(default_factory=list)  # After the copies.
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    _ties: list[_Tie] = field(default_factory=list)
    # The key and the variable that each copy came from.
    _origins: dict[LiveTensor, tuple[str, object]] = field(default_factory=dict)
    _own_loads: list[_OwnLoad] = field(default_factory=list)
    _begun: list[_OwnLoad] = field(default_factory=list)

    def add(self, key: str, part: Tensor, live: LiveTensor, variable: object = None) -> None:
        """Copy `part` into `live`. Parts of one `variable` in the file are known to agree."""
        if live not in self.copies:
            self.copies[live] = part
            self._origins[live] = key, variable
            return
        first_key, first_variable = self._origins[live]
        if variable is None or variable != first_variable:
            self._ties.append(_Tie(first_key, self.copies[live], key, part))

    def add_own_load(
        self, name: str, get: Callable[[], Any], load: Callable[[Any], object], saved: Any
    ) -> None:
        """Have an object take a saved state through its own code, which may still refuse."""
        before = map_leaves(get(), _backup)
        change = _OwnLoad(name, functools.partial(load, saved), functools.partial(load, before))
        self._own_loads.append(change)

    def add_masters(self, state: State, optimizer: Optimizer, names: Container[str]) -> None:
        """Copy the loaded weights into the master weights of these parameters.

        Left alone, those would put the old values back at the next step.
        """
        pairs = []
        for (name, slot), master in optimizer.slots.items():
            if slot == MASTER_SLOT and name in names and name in state.owners:
                share = state.slot_share(optimizer, name, slot, master)
                pairs.append((state.tensors[state.owners[name]], master, share))

        def copy_weights() -> None:
            copies = []
            for weight, master, share in pairs:
                values = weight.source()
                if weight.share:
                    values = weight.share.in_whole(values)
                if share:
                    values = share.read_from(values, master.shape)
                copies.append((cast(values, master.dtype, weight.name), master))
            write_into(copies)

        self.actions.append(copy_weights)

    def add_loaders(self, model: Model) -> None:
        """Have each Layer with a `set_state_dict` of its own take its weights. Call this last."""
        if not model.is_plain:
            self._check_computed_weights(model)
        self.raise_problems("this model", "Give the Layer a set_state_dict() that takes it back.")
        for prefix, layer in model.loaders:
            weights = {
                key.removeprefix(prefix): live
                for key, live in model.weights.items()
                if key.startswith(prefix)
            }
            self._add_loader(layer, weights)

    def _check_computed_weights(self, model: Model) -> None:
        """A computed weight needs a loader, or else the real tensor behind it in the file."""
        prefixes = tuple(prefix for prefix, _ in model.loaders)
        for key, live in model.weights.items():
            can_be_set = key.startswith(prefixes) or model.unlisted.get(key) in self.copies
            if live.is_computed and live in self.copies and not can_be_set:
                self.problems.append(f"{key}  is computed by state_dict(), and cannot be set")

    def _add_loader(self, layer: Any, weights: dict[str, LiveTensor]) -> None:
        parts = {key: self.copies[live] for key, live in weights.items() if live in self.copies}
        # Where an engine keeps the values elsewhere, a Layer's own code cannot take them.
        if not parts or any(live.outer is not live.tensor for live in weights.values()):
            return
        state_before = map_leaves(dict(own_state_dict(layer)), _backup)
        tensors_before = [(x, _backup(x)) for x in (*layer.parameters(), *layer.buffers())]
        computed = [key for key in parts if weights[key].is_computed]

        def undo() -> None:
            layer.set_state_dict(state_before)
            for tensor, values in tensors_before:
                tensor.copy_(values, True)

        load = functools.partial(_load_layer, layer, state_before, parts, computed)
        self._own_loads.append(_OwnLoad(f"{type(layer).__name__}.set_state_dict", load, undo))

    def raise_problems(self, subject: str, advice: str = FINE_TUNE) -> None:
        """Raise MismatchError if any problem has been noted."""
        if self.problems:
            listed = some_of(self.problems, 12, "\n  ")
            raise MismatchError(f"{self.path} does not fit {subject}.\n  {listed}\n{advice}")

    def verify(self, if_untied: str) -> None:
        """Check every byte that `apply` will read. `if_untied` is the advice for a broken tie."""
        verify([*self.copies.values(), *(tie.second for tie in self._ties)])
        for tie in self._ties:
            if tie.first.copy().tobytes() != tie.second.copy().tobytes():
                raise MismatchError(
                    f"{tie.first_key} and {tie.second_key} are one tied weight in the model, but "
                    f"differ in {self.path}. {if_untied}"
                )

    def apply(self, agree: Callable[[Callable[[], None]], object] = lambda step: step()) -> None:
        """Change the job. If this raises an error, the job is as it was.

        `agree` runs a step on all ranks, and raises on each if it fails on any.
        """
        with signals_deferred(insisting=False):
            try:
                agree(self._load_own)
            except BaseException:  # On this rank or on another.
                self._undo_own()
                raise
            pairs = [(part, live) for live, part in self.copies.items() if not live.is_computed]
            waiting: list[Callable[[], object]] = [
                functools.partial(write_into, pairs, may_have_moved=bool(self._own_loads)),
                *self.actions,
            ]
            try:
                _finish(waiting)
            except (KeyboardInterrupt, SystemExit):  # From a handler that is not Python's.
                _finish(waiting)
                raise

    def _load_own(self) -> None:
        """Run the user's own loaders. They go first, because only they can still refuse."""
        for change in self._own_loads:
            self._begun.append(change)
            try:
                change.load()
            except Exception as error:
                raise MismatchError(
                    f"{self.path} does not fit {change.name}, which raised {error!r}. Nothing was "
                    "loaded. To go on without an extra, leave it out."
                ) from error
        if self._own_loads:
            check_unchanged(self.copies.values())

    def _undo_own(self) -> None:
        for change in reversed(self._begun):
            try:
                change.undo()
            except Exception as error:
                logger.warning("%s could not be put back as it was: %r", change.name, error)


def _finish(steps: list[Callable[[], object]]) -> None:
    """Run each step and remove it, so that a second call goes on where the first was stopped."""
    while steps:
        steps[0]()
        del steps[0]


def _backup(leaf: Any) -> Any:
    if is_paddle_tensor(leaf):
        with dygraph():
            return leaf.detach().clone() if leaf._is_initialized() else leaf
    return copy.deepcopy(leaf)


def _load_layer(
    layer: Any, state_before: Mapping[str, Any], parts: dict[str, Tensor], computed: list[str]
) -> None:
    state = map_leaves(dict(state_before), _backup)
    for key, part in parts.items():
        is_array = isinstance(state_before[key], np.ndarray)
        state[key] = part.copy() if is_array else to_paddle(part.copy(), part.dtype)
    layer.set_state_dict(state)
    if computed:
        check_loaded(dict(own_state_dict(layer)), {key: parts[key] for key in computed})


def check_loaded(now: Any, saved: Any) -> None:
    """Raise ValueError unless an object's state, `now`, shows all the values that were saved."""
    shown = dict(leaves(now))
    for path, value in leaves(saved):
        if not _are_close(_numbers(shown.get(path)), _numbers(value)):
            raise ValueError(f"state_dict() does not show the {path[0]!r} that was just set")


def _are_close(first: Any, second: Any) -> bool:
    if first is second:
        return True
    with contextlib.suppress(TypeError, ValueError):
        if np.array_equal(first, second):
            return True
        # A transform and its inverse may round.
        return np.allclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True)
    return False


def _numbers(value: Any) -> Any:
    value = LiveTensor(value).source() if is_paddle_tensor(value) else value
    return as_numbers(value.copy(), value.dtype) if isinstance(value, Tensor) else value


def read_state(tree: Any, as_tensor: Callable[[], bool] = lambda: False) -> Any:
    """Verify and read a stored state.

    A tagged array becomes a Paddle tensor. For each other array in turn, `as_tensor` decides.
    """

    def read(leaf: Any) -> Any:
        if is_tagged(leaf):
            return to_paddle(leaf[1].copy(), leaf[1].dtype)
        if isinstance(leaf, Tensor):
            return to_paddle(leaf.copy(), leaf.dtype) if as_tensor() else leaf.copy()
        return leaf

    verify(tensors_in(tree))
    return map_leaves(tree, read, is_leaf=is_tagged)
