"""Plans a resume from one checkpoint. Unlike a pretrained load, it skips nothing unless told to."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from ppckpt.errors import CheckpointError, MismatchError, some_of
from ppckpt.formats.contents import Contents
from ppckpt.load.attributes import plan_attributes
from ppckpt.load.optimizers import MatchedWeights, plan_optimizers
from ppckpt.load.plan import FINE_TUNE, Plan, read_state
from ppckpt.load.rates import plan_rate
from ppckpt.load.request import ResumeOptions
from ppckpt.load.weights import WeightsPlanner
from ppckpt.runtime import generators, rates
from ppckpt.runtime.live import is_paddle_tensor
from ppckpt.runtime.parallel import shares, tensor_parallel
from ppckpt.runtime.plain_dicts import IN_PLACE, SHARED, PlainDict, loader_of, share_again
from ppckpt.runtime.state import COPIES, UNLISTED, State
from ppckpt.tensors.generated_names import with_new_name, with_new_names
from ppckpt.tensors.trees import Path, leaves, materialize


class Restore:
    """A resume that is planned and verified. The job does not change until `plan.apply`.

    Attributes:
        states: The `states` that were passed to the save.
        run_facts: What the save recorded of its run.
        left_to_others: A bit for each stored weight, set if another rank must take it.
    """

    def __init__(self, state: State, contents: Contents, options: ResumeOptions) -> None:
        self.contents = contents
        self.plan = Plan(contents.path)
        self._state, self._options = state, options
        self._restored_dicts: dict[str, PlainDict] = {}
        self._original_paths: set[Path] = set()  # Each begins with the extra's name.
        try:
            self._plan_all()
        except MismatchError:
            # Damage can pass for a mismatch, and only damage lets a resume fall back.
            self._verify_files()
            raise
        except CheckpointError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self._verify_files()
            raise MismatchError(
                f"{contents.path} cannot be fitted to this job: {error!r}. {FINE_TUNE}"
            ) from error
        if not state.is_sharded:  # Of a sharded job, each rank verifies only what it reads.
            self._verify_files()
        self.plan.verify(FINE_TUNE)

    def refuse_unclaimed(self, left_by_all: int) -> None:
        """Raise MismatchError for the stored weights that every rank has left to the others."""
        keys = [key for at, key in enumerate(self._stored_keys) if left_by_all >> at & 1]
        self.plan.problems += [f"{key}  only in the file" for key in sorted(keys)]
        self.plan.raise_problems("this model")

    def _verify_files(self) -> None:
        needs_optimizer = any(not each.extra for each in self._state.optimizers)
        self.contents.verify_for_resume(self._state.ranks.rank, optimizer=needs_optimizer)

    def _plan_all(self) -> None:
        state, contents, plan = self._state, self.contents, self.plan
        self.states = materialize(contents.states())
        self._rank0 = contents.rank_state(0)  # Empty in another program's checkpoint.
        self.run_facts = self._rank0.get("run", {})
        self._extras = contents.extras()
        weights = WeightsPlanner(state, contents, self._extras, plan, self._options)
        matched = weights.plan()
        self._stored_keys = list(contents.weights.tensors) if state.model.is_partial else []
        left = set(weights.left_to_others)
        self.left_to_others = sum(
            1 << at for at, key in enumerate(self._stored_keys) if key in left
        )
        if state.optimizers:
            plan_optimizers(state, contents, matched, plan, self._options)
        self._plan_rank_state(matched)
        plan.add_loaders(state.model)

    def _plan_rank_state(self, matched: MatchedWeights) -> None:
        """Plan what each rank saved for itself. On another layout, rank 0's stands in."""
        state, contents = self._state, self.contents
        saved_ranks = contents.manifest.world_size if contents.manifest else 1
        degrees = shares.degrees()
        layout = self._rank0.get("layout", degrees if saved_ranks > 1 else {})
        saved_degrees = {name: layout.get(name, 1) for name in degrees}
        is_same_layout = (saved_ranks, saved_degrees) == (state.ranks.world_size, degrees)
        has_moved = bool(self._rank0) and not is_same_layout

        # The ranks of a tensor-parallel group must draw the same numbers outside split layers.
        self._plan_generators(0 if has_moved and degrees["tensor"] > 1 else state.ranks.rank)
        own = {} if has_moved else contents.rank_state(state.ranks.rank)
        if own:
            self._plan_tracker(own)
        if has_moved and state.trains:
            self._warn_of_other_layout(saved_ranks, saved_degrees, degrees)
        plan_attributes(state, self._saved_attributes(own, saved_ranks, saved_degrees), self.plan)

        recorded = self._rank0.get("extras", {}) | own.get("extras", {})
        self._recorded_originals = self._rank0.get(IN_PLACE, {}) | own.get(IN_PLACE, {})
        is_split_alike = state.splits_weights and not has_moved
        self._plan_extras(recorded, matched, () if is_split_alike else contents.split_extras())
        if shared := (own or self._rank0).get(SHARED):
            self._plan_shared_objects(shared, matched.new_names(state))

    def _saved_attributes(
        self, own: dict[str, Any], saved_ranks: int, saved_degrees: dict[str, int]
    ) -> dict[str, Any] | None:
        if own or "attributes" not in self._rank0:
            return own.get("attributes")
        # Each stage of a pipeline saved only its own Layers'. The lowest rank's count.
        merged: dict[str, Any] = {}
        for rank in range(saved_ranks if saved_degrees["pipeline"] > 1 else 1):
            merged = self.contents.rank_state(rank)["attributes"] | merged
        return merged

    def _plan_generators(self, rank: int) -> None:
        saved = self.contents.rank_state(rank).get("generators")
        if saved is not None:
            restore = generators.prepare(materialize(saved), trains=self._state.trains)
            self.plan.actions.append(restore)

    def _plan_tracker(self, own: dict[str, Any]) -> None:
        tracker, device = own.get("tracker", {}), (own.get("generators") or {}).get("device")
        restore, missing = tensor_parallel.prepare_tracker(materialize(tracker), device)
        self.plan.actions.insert(0, restore)
        if missing and self._state.trains:
            self.plan.warnings.append(
                f"Fleet's generator {some_of(missing)} is not restored from {self.plan.path}, so "
                "dropout between split layers will differ from an unbroken run's. It must exist "
                "at the save and before the restore."
            )

    def _warn_of_other_layout(
        self, saved_ranks: int, saved_degrees: dict[str, int], degrees: dict[str, int]
    ) -> None:
        how = ""
        if saved_degrees != degrees:
            how = f", with the degrees {degrees} in place of {saved_degrees}"
        warning = (
            f"{self.plan.path} was saved by {saved_ranks} rank(s) and is resumed by "
            f"{self._state.ranks.world_size}{how}. Weights and optimizer state have the saved "
            "values; random draws and batches will differ from an unbroken run's."
        )
        is_split_anew = saved_degrees["tensor"] != degrees["tensor"]
        if is_split_anew and not self._state.model.fused.is_informed:
            warning += (
                " If a layer holds several projections side by side, as in [q | k | v], they are "
                "now mixed up: call ppckpt.declare_fused on it before the restore."
            )
        self.plan.warnings.append(warning)

    def _plan_extras(
        self, recorded: dict[str, Any], matched: MatchedWeights, split: Collection[str]
    ) -> None:
        """`recorded` has the extras as ppckpt stored them. `split` names those that fit no rank."""
        state, plan, fresh = self._state, self.plan, []
        saved = self._extras | recorded
        for name in (*state.layers, *state.extras):
            extra = state.extras.get(name)
            if name in matched.layers:
                continue
            if name not in saved:
                if getattr(extra, "is_optional", False) is True:  # A loop says where it goes on.
                    continue
                if self._is_required(name):
                    plan.problems.append(f"{name}  is not in the file")
                else:
                    fresh.append(name)
            elif name in split:
                if self._options.may_start_fresh(name):
                    fresh.append(name)
                else:
                    plan.problems.append(f"{name}  holds each rank's own tensors of another layout")
            elif name in state.layers:
                plan.problems.append(f"{name}  is a Layer here, and was not when saved")
            elif rates.is_scheduler(extra):
                plan_rate(rates.Rate(extra), materialize(saved[name]), plan, self._options)
            else:
                self._plan_extra(name, extra, saved[name], name in recorded, matched)
        plan.raise_problems(
            "these extras",
            "To let an extra start afresh, name it in Global.fresh_state (or fresh_state=).",
        )
        if fresh:
            plan.warnings.append(f"{plan.path} lacks {some_of(fresh)}, which starts afresh.")
        if state.trains:
            self._warn_of_unused_extras(saved)

    def _is_required(self, name: str) -> bool:
        """Whether it is an error that the checkpoint lacks this extra."""
        if name.endswith(UNLISTED) or self._options.may_start_fresh(name):
            return False
        # Other programs store no extras, but for the Layers that a drop-in module names.
        return bool(self._rank0) or (self._options.drop_in and name in self._state.layers)

    def _plan_extra(
        self, name: str, extra: Any, saved: Any, is_recorded: bool, matched: MatchedWeights
    ) -> None:
        if hasattr(extra, "is_enable"):  # A GradScaler.
            if saved == {}:
                return  # It was off, as it is under bfloat16 from its first use on.
            if saved and extra.is_enable() is False:
                self.plan.warnings.append(f"{name} is disabled here, so its state is not restored.")
        # Another program's file does not say whether its arrays were Paddle's tensors.
        as_tensors = not is_recorded and _has_paddle_tensors(extra.state_dict())
        value = read_state(saved, lambda: as_tensors)
        new_names = matched.new_names(self._state)
        value = with_new_names(value, new_names)
        load = loader_of(extra)
        if isinstance(extra, PlainDict):
            load = self._plain_dict_loader(name, extra, value, new_names)
        self.plan.add_own_load(f"extras[{name!r}]", extra.state_dict, load, value)

    def _plain_dict_loader(
        self, name: str, extra: PlainDict, saved: Any, new_names: dict[str, str]
    ) -> Callable[[Any], None]:
        """The call that writes in place those values that the saved job had changed in place."""
        originals = self._state.originals.get(name)
        if originals and name in self._recorded_originals:
            paths = [_renamed(path, new_names) for path in self._recorded_originals[name]]
            in_place = originals.matching(extra, paths)
            self._restored_dicts[name] = extra
            self._original_paths |= {(name, *path) for path in in_place}
            return functools.partial(extra.set_state_dict, in_place=in_place)
        if self._state.trains and (keys := extra.mutable_keys(saved)):
            listed = some_of([f"{name}[{key!r}]" for key in keys])
            self.plan.warnings.append(
                f"{self.plan.path} does not record whether the loop changes {listed} in place. "
                "Tensors and dicts are written in place, and other values are assigned, which "
                "matters only if you have a second name for one. To have it recorded, pass the "
                "dict to init_model in a first run too."
            )
        return extra.set_state_dict

    def _plan_shared_objects(self, shared: list[list[Path]], new_names: dict[str, str]) -> None:
        groups = [[(path[0], *_renamed(path[1:], new_names)) for path in paths] for paths in shared]
        self.plan.actions.append(
            functools.partial(share_again, self._restored_dicts, groups, self._original_paths)
        )

    def _warn_of_unused_extras(self, saved: Collection[str]) -> None:
        state = self._state
        optimizers = [each.extra for each in state.optimizers]
        known = {COPIES, UNLISTED, *state.layers, *state.extras, *optimizers}
        if unused := [name for name in saved if name not in known]:
            self.plan.warnings.append(
                f"{self.plan.path} also holds {some_of(unused)}, which is not restored. To "
                "restore it, pass it through `extras`."
            )


def _renamed(path: Path, new_names: dict[str, str]) -> Path:
    return tuple(with_new_name(key, new_names) for key in path)


def _has_paddle_tensors(tree: Any) -> bool:
    return any(is_paddle_tensor(leaf) for _, leaf in leaves(tree))
