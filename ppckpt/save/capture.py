"""Lays a State out as the files of a checkpoint. No tensor is copied here."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppckpt.errors import SaveError, some_of
from ppckpt.formats.paddle_pickle import NAME_TABLE, TENSOR_TAG, state_dict_layout
from ppckpt.formats.pickles.encoder import encode
from ppckpt.projects import layouts
from ppckpt.projects.project import Project
from ppckpt.runtime import audit, generators, rates
from ppckpt.runtime.live import LiveTensor, is_paddle_tensor, plain_value
from ppckpt.runtime.parallel import shares, tensor_parallel
from ppckpt.runtime.plain_dicts import IN_PLACE, SHARED, PlainDict, shared_paths
from ppckpt.runtime.state import State, display_key, parameter_key
from ppckpt.save.attributes import AttributesCapture
from ppckpt.save.draft import Draft, Frozen, Member, SavedAs, list_of
from ppckpt.save.optimizers import OptimizerCapture, with_tagged_tensors
from ppckpt.save.own_pieces import OwnPieces
from ppckpt.save.replicas import ReplicaSampler
from ppckpt.tensors import Tensor
from ppckpt.tensors.pieces import TensorKey, describe_key
from ppckpt.tensors.trees import leaves
from ppckpt.weights.record import IN_RANK_FILE


class Capture:
    """This rank's part of each save, for as long as the job's structure stays the same.

    Rank 0 takes all that is replicated. Every rank takes its pieces, generators and extras. What
    follows from the structure is encoded once, and `draft` adds what varies.
    """

    def __init__(self, state: State, layout: Project, checks: audit.Audit, as_list: bool) -> None:
        """`as_list` stores even a single optimizer in a list, as the user passed it."""
        checks.check_structure(state)
        self.state = state
        self._project = layout
        self._audit = checks
        self._as_list = as_list or sum(not each.extra for each in state.optimizers) > 1
        self._replicas = ReplicaSampler(state)
        self._is_rank0 = state.ranks.rank == 0
        self._sampled_parameters = audit.sampled_parameters(state)
        self._transient_layers = audit.with_transient_buffers(state)
        self._attributes = AttributesCapture(state, checks)

        self._pieces = OwnPieces()
        self._parameter_pieces: list[tuple[TensorKey, list[Tensor]]] = []
        self._whole: dict[TensorKey, LiveTensor] = {}  # The tensors that are not split.
        for key, live in state.tensors.items():
            if live.share:
                parts = self._pieces.add(key, live.name, live, live.share, _source(key, live))
                if live.is_parameter:
                    self._parameter_pieces.append((key, parts))
            elif self._is_rank0:
                self._whole[key] = live
        self._optimizers = [
            OptimizerCapture(state, index, self._pieces, self._key_in_file)
            for index in range(len(state.optimizers))
        ]

        self._weight_files: dict[str, Member] = {}
        self._trained_weights: tuple[str, dict[str, Any]] | None = None  # Their suffix and values.
        self._layer_extras: dict[str, Any] = {}
        if self._is_rank0:
            self._lay_out_weights()

    @functools.cached_property
    def frozen(self) -> Frozen | None:
        """What `save_frozen="once"` can leave out. None on a rank that writes no whole weights."""
        if self._trained_weights is None:
            return None
        suffix, weights = self._trained_weights
        frozen = set(self.state.frozen_keys())
        if split := frozen - weights.keys():
            self._audit.warn(
                f"{some_of(sorted(split))} is frozen, and is split across the ranks, so "
                "save_frozen does not apply to it: each save writes it."
            )
        names = weights.get(NAME_TABLE, {key: key for key in weights})
        keys = [key for key in names if key in frozen]
        return Frozen(suffix, names, keys, self.state.model.by_variable)

    def draft(
        self,
        header: Draft,
        states: Mapping[str, Any],
        run_facts: dict[str, Any],
        *,
        check_finite: bool,
        weights_record: dict[str, Any] | None = None,
        may_wait_for_device: bool = True,
    ) -> Draft:
        """Add this rank's files to `header`, a Draft that has only names, a step and metrics."""
        state = self.state
        self._audit.check_gradients(self._sampled_parameters, may_wait=may_wait_for_device)
        self._audit.check_buffers(self._transient_layers)
        members, rank_state = dict(self._weight_files), self._rank_state()
        if weights_record is not None:
            _add_weights_record(members, weights_record)
            if state.model.is_partial:
                rank_state[IN_RANK_FILE] = weights_record
        if self._is_rank0:
            rank_state["run"] = run_facts
            if state.ranks.world_size > 1:
                split = self._split_extras(rank_state["extras"])
                rank_state["layout"] = self._layout | {"split extras": split}
            if state.program is not None:
                self._add_program_optimizer(members, rank_state)
            else:
                self._add_optimizers(members, rank_state, states)
            self._add_extra_files(members)
            members[self._project.states_suffix] = _member(dict(states), "states", protocol=2)
        rank_file = self._pieces.in_blocks(_member(rank_state, "checkpoint").encoded)
        members[layouts.rank_suffix(state.ranks.rank)] = Member(rank_file, {})
        return replace(
            header,
            members=members,
            pieces=self._pieces.described(),
            must_be_finite=self._must_be_finite if check_finite else {},
            declared_shards=[name for name in state.shards if name not in state.declared],
            samples=self._replicas.take(),
        )

    @functools.cached_property
    def _layout(self) -> dict[str, Any]:
        """How the job is spread over the ranks."""
        degrees = shares.degrees()
        knows_fused = degrees["tensor"] > 1 and self.state.model.fused.is_informed
        return degrees | {"tied": self.state.tied_keys(), "knows fused": knows_fused}

    def _rank_state(self) -> dict[str, Any]:
        """What every rank puts into its own file."""
        state = self.state
        rank_state = {
            "extras": self._layer_extras | self._extra_states(),
            "attributes": self._attributes.changes(),
            "generators": generators.capture(),
            "shards": self._pieces.tensors,
        }
        rank_state |= self._plain_dict_records()
        if tracker := tensor_parallel.capture_tracker():
            rank_state["tracker"] = tracker
        is_fused = any(x.buffer for each in state.optimizers for x in each.trained.values())
        if state.model.is_partial or is_fused:  # Rank 0 then does not know what the others train.
            rank_state["trainable"] = [each.trainable for each in self._optimizers]
        return rank_state

    def _extra_states(self) -> dict[str, Any]:
        """Extras with Paddle tensors are replicated as the weights are. Others differ by rank."""
        writes_tensors = self._is_rank0 or self.state.splits_weights
        stored = {}
        for name, extra in self.state.extras.items():
            if rates.is_scheduler(extra):
                stored[name] = rates.Rate(extra).describe()
                continue
            value = extra.state_dict()
            if writes_tensors or not any(is_paddle_tensor(leaf) for _, leaf in leaves(value)):
                stored[name] = with_tagged_tensors(value)
        return stored

    def _plain_dict_records(self) -> dict[str, Any]:
        """Which values of the plain dicts the loop has not replaced, and which are one object."""
        originals = self.state.originals
        dicts = {
            name: extra
            for name, extra in self.state.extras.items()
            if isinstance(extra, PlainDict) and name in originals
        }
        if not dicts:
            return {}
        in_place = {name: originals[name].record(extra) for name, extra in dicts.items()}
        return {IN_PLACE: in_place, SHARED: shared_paths(dicts)}

    def _split_extras(self, stored: dict[str, Any]) -> list[str]:
        """The extras whose tensors may be split as this rank's weights are."""
        if not self.state.splits_weights:
            return []
        return [
            name
            for name in self.state.extras
            if any(_may_follow_weights(leaf) for _, leaf in leaves(stored[name]))
        ]

    @functools.cached_property
    def _must_be_finite(self) -> dict[str, Tensor]:
        """What `check_finite` looks at, by its name in a message."""
        # A buffer may hold infinities by design, as an attention mask does.
        checked = [(key, [live.source()]) for key, live in self._whole.items() if live.is_parameter]
        checked += self._parameter_pieces
        for optimizer in self._optimizers:
            checked += optimizer.must_be_finite
        found: dict[str, Tensor] = {}
        for key, parts in checked:
            for part in parts:
                name = describe_key(key)
                found[f"{name} ({len(found)})" if name in found else name] = part
        return found

    def _lay_out_weights(self) -> None:
        """Put the model and each Layer among the extras into the file that the project names."""
        state, project, model = self.state, self._project, self.state.model
        has_pieces = state.shards or any(live.share for live in state.tensors.values())
        meta: dict[str, Any] = {"sharded": True} if has_pieces else {}
        files = self._weight_files

        beside = [("extras", name) for name in project.beside_weights]
        weights = self._state_dict(("weights",), *beside)
        if model.by_variable:
            meta["use_order"] = model.use_order
            weights |= {name: model.rates[name].source() for name in model.rates_among_weights}
        suffix = layouts.WEIGHTS
        if project.averaged in state.layers:  # The average takes the place of the weights.
            files[suffix] = _member(self._state_dict(("extras", project.averaged)), "weights", meta)
            suffix = layouts.TRAINED_WEIGHTS
        files[suffix] = _member(weights, "weights", meta)
        self._trained_weights = suffix, weights

        placed = [*project.beside_weights, project.averaged]
        for suffix in project.extra_files:
            if (name := layouts.EXTRA_FILES[suffix]) in state.layers:
                files[suffix] = _member(self._state_dict(("extras", name)), name, meta)
                placed.append(name)

        self._layer_extras = {name: {} for name in state.layers if name not in placed}
        if not self._layer_extras:
            return
        for key, live in self._whole.items():
            if key[0] == "extras" and key[1] in self._layer_extras:
                self._layer_extras[key[1]][key[2]] = (TENSOR_TAG, live.source())

    def _state_dict(self, *owners: TensorKey) -> dict[str, Any]:
        """The whole tensors whose keys begin with one of `owners`, as Paddle saves weights."""
        tensors, names = {}, {}
        for key, live in self._whole.items():
            if key[:-1] not in owners:
                continue
            name = key[-1]
            if name in tensors:
                raise SaveError(
                    f"the model and {some_of(self._project.beside_weights)} share a file, and "
                    "have keys in common. Rename those layers"
                )
            tensors[name], names[name] = _source(key, live), live.name
        return tensors if self.state.model.by_variable else state_dict_layout(tensors, names)

    def _key_in_file(self, key: TensorKey) -> str:
        is_beside_weights = key[0] == "extras" and key[1] in self._project.beside_weights
        return key[-1] if is_beside_weights else parameter_key(key)

    def _add_program_optimizer(
        self, members: dict[str, Member], rank_state: dict[str, Any]
    ) -> None:
        rank_state["rates"] = [rate.describe() for rate in self.state.rates()]
        if self._optimizers:  # A Program has at most one.
            encoded, record = self._optimizers[0].for_program()
            members[layouts.OPTIMIZER] = Member(encoded, {"static": True, "optimizers": [record]})

    def _add_optimizers(
        self, members: dict[str, Member], rank_state: dict[str, Any], states: Mapping[str, Any]
    ) -> None:
        more_entries = {}
        if self._project.epoch_in_optimizer:
            more_entries[layouts.EPOCH_IN_OPTIMIZER] = int(states.get("epoch") or 0)
        parts, records, rank_state["rates"] = [], [], []
        for capture, rate in zip(self._optimizers, self.state.rates()):
            if capture.optimizer.extra:
                _add_extra_optimizer(rank_state, capture.optimizer.extra, *capture.for_extra(rate))
                continue
            encoded, record = capture.for_file(rate, more_entries, in_list=self._as_list)
            parts.append(encoded)
            records.append(record)
            rank_state["rates"].append(rate.describe())
        if parts:
            meta: dict[str, Any] = {"optimizers": records}
            if self.state.is_sharded:
                meta["sharded"] = True
            members[layouts.OPTIMIZER] = Member(list_of(parts) if self._as_list else parts[0], meta)

    def _add_extra_files(self, members: dict[str, Member]) -> None:
        """Add the extras that the project keeps in files of their own."""
        for suffix in self._project.extra_files:
            if (name := layouts.EXTRA_FILES[suffix]) in self.state.extras:
                members[suffix] = _member(self.state.extras[name].state_dict(), name)


def _add_weights_record(members: dict[str, Member], record: dict[str, Any]) -> None:
    for suffix in members.keys() & {layouts.WEIGHTS, layouts.TRAINED_WEIGHTS}:
        encoded, meta = members[suffix]
        members[suffix] = Member(encoded, meta | {"record": record})


def _add_extra_optimizer(
    rank_state: dict[str, Any], name: str, value: dict[Any, Any], record: dict[str, Any]
) -> None:
    """One extra can be several optimizers, as LookAhead and the one inside it are."""
    rank_state.setdefault("optimizers", {}).setdefault(name, []).append(record)
    earlier = rank_state["extras"].get(name)
    if earlier is None:
        rank_state["extras"][name] = value
    elif isinstance(earlier, list):
        earlier.append(value)
    else:
        rank_state["extras"][name] = [earlier, value]


def _source(key: TensorKey, live: LiveTensor) -> Tensor:
    """The model's weights take the type that `amp.decorate` was told to save."""
    if key[0] != "weights" or live.saved_dtype == live.dtype:
        return live.source()
    return SavedAs(live.source(), live.saved_dtype, display_key(key))


def _may_follow_weights(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # Whole numbers are a sampler's, or a generator's.
        return value.size > 1 and value.dtype.kind == "f"
    return is_paddle_tensor(value) and value._numel() > 1


def _member(value: Any, name: str, meta: dict[str, Any] | None = None, protocol: int = 4) -> Member:
    return Member(encode(value, name, protocol=protocol, convert=plain_value), meta or {})
