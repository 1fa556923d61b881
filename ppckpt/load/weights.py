"""Plans the weights of a resume: the model's, and those of the Layers among the extras."""

from typing import Any

from ppckpt.errors import some_of
from ppckpt.formats.contents import AVERAGED, Contents, Weights
from ppckpt.load.matching import match
from ppckpt.load.optimizers import MatchedWeights
from ppckpt.load.plan import FINE_TUNE, Misfit, Plan, fitted
from ppckpt.load.request import Request, ResumeOptions
from ppckpt.load.split_models import Completion
from ppckpt.runtime import recording
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import Model
from ppckpt.runtime.state import COPIES, UNLISTED, State, display_key, parameter_key
from ppckpt.tensors import FileTensor, Tensor
from ppckpt.tensors.generated_names import without_rank
from ppckpt.tensors.pieces import TensorKey

_IF_CHANGED = (
    "If these changed during training, as a buffer that grows or a layer that is fused does, name "
    f"them in Global.fresh_state (or fresh_state=), and they are left as they are. {FINE_TUNE}"
)


class WeightsPlanner:
    """Every weight must be on both sides and fit, unless `fresh_state` names it."""

    def __init__(
        self,
        state: State,
        contents: Contents,
        extras: dict[str, Any],
        plan: Plan,
        options: ResumeOptions,
    ) -> None:
        self._state, self._contents, self._extras = state, contents, extras
        self._plan, self._options = plan, options
        completion = Completion(contents, state.model)
        self._saved = completion.weights(_weights_to_resume(state, contents))
        self._matched = MatchedWeights(self._saved, completion)
        self._excused: list[str] = []
        # Stored weights that are left to another stage or expert. One of the ranks must take each.
        self.left_to_others: list[str] = []

    def plan(self) -> MatchedWeights:
        """Add the copies to the plan, or raise MismatchError."""
        state, plan = self._state, self._plan
        if self._saved.framework == "torch":
            plan.problems.append("its layers are laid out as PyTorch's are")
            plan.raise_problems("this model")
        found = match(self._saved, state.model, Request(plan.path, exact=True), plan.path)
        plan.warnings += found.warnings
        plan.actions.append(
            recording.plan_origins(state.model, self._contents, self._saved, found.pairs)
        )
        self._plan_model(found.pairs)
        stand_ins = set(self._matched.completion.stored_keys.values())
        unused = [key for key in found.unexpected if key not in stand_ins]
        self._matched.elsewhere |= stand_ins
        for name, layer in state.layers.items():
            unused = self._plan_layer(name, layer, unused)
        self._check_unused(unused)
        self._plan_stage_copies()
        plan.raise_problems("this model", _IF_CHANGED)
        if self._excused and not plan.copies:
            plan.problems.append("no weight fits")
            plan.raise_problems("this model")
        if self._excused:
            plan.warnings.append(
                f"As fresh_state allows, these weights are not restored from {plan.path}: "
                f"{some_of(self._excused, 12, '; ')}."
            )
        return self._matched

    def _plan_model(self, saved_keys: dict[str, str]) -> None:
        weights, saved = self._state.model.weights, self._saved
        unlisted = self._extras.get(UNLISTED, {})
        # The Layers among the extras too may share a tensor with the model.
        may_have_ties = bool(self._state.layers) or len(set(weights.values())) < len(weights)
        for key, live in weights.items():
            saved_key = saved_keys.get(key)
            tensor = saved.tensors.get(saved_key or "")
            if saved_key is None:
                self._take(("weights", key), live, None, "")
            elif key in unlisted and not live.is_computed:  # These are its exact values.
                exact = self._matched.completion.tensor(unlisted[key], live)
                self._take(("weights", key), live, exact, saved_key, variable=id(live))
            elif not may_have_ties and _is_stored_as_it_is(tensor, live):
                assert tensor is not None
                self._plan.copies[live] = tensor  # The usual case, at little cost.
                self._matched.keys["weights", key] = saved_key
            else:
                variable = saved.names.get(saved_key) or saved_key
                self._take(("weights", key), live, tensor, saved_key, variable)

    def _plan_layer(self, name: str, layer: Model, unused: list[str]) -> list[str]:
        """Plan a Layer among the extras. Returns the keys of the file that are still unused."""
        stored = self._extras.get(name)
        if isinstance(stored, dict) and all(isinstance(x, Tensor) for x in stored.values()):
            self._matched.layers.add(name)
            self._plan_layer_from_extra(name, layer, stored)
            return unused
        if not layer.weights.keys() <= set(unused):
            return unused  # It is reported with the other extras.
        # Its weights are among the model's, as PaddleClas stores those of a loss.
        self._matched.layers.add(name)
        for key, live in layer.weights.items():
            self._take(("extras", name, key), live, self._saved.tensors.get(key), key)
        return [key for key in unused if key not in layer.weights]

    def _plan_layer_from_extra(self, name: str, layer: Model, stored: dict[str, Tensor]) -> None:
        state, is_unlisted = self._state, name.endswith(UNLISTED)
        completion = Completion(self._contents, state.models.get(name, state.model))
        if not is_unlisted:
            for key in stored.keys() - layer.weights.keys():
                if state.is_elsewhere(key, layer) or f"{name}.{key}" in state.shards:
                    self._matched.elsewhere.add(f"{name}:{key}")
                else:
                    self._refuse(f"{name}.{key}", "only in the file")
        for key, live in layer.weights.items():
            full_key = ("extras", name, key)
            if is_unlisted and (live in self._plan.copies or key not in stored):
                self._matched.keys[full_key] = parameter_key(full_key)
            else:
                tensor = stored.get(key)
                if tensor is not None:
                    tensor = completion.tensor(tensor, live)
                self._take(full_key, live, tensor, parameter_key(full_key))

    def _check_unused(self, keys: list[str]) -> None:
        """A stored weight that has no tensor here must be another rank's."""
        model, variables = self._state.model, self._saved.names
        tied = {variables[key] for key in self._state.tied_keys().values() if key in variables}
        for key in keys:
            if variables.get(key) in tied:
                pass  # A further key of a tied weight, which the pipeline may have on no stage.
            elif not self._state.is_elsewhere(key):
                self._refuse(key, "only in the file")
            elif model.is_partial and not self._options.may_start_fresh(key):
                self.left_to_others.append(key)
            self._matched.elsewhere.add(without_rank(key))

    def _plan_stage_copies(self) -> None:
        """A later pipeline stage takes its own values of a tied layer, or else the first's."""
        state, matched = self._state, self._matched
        stored = dict(self._extras.get(COPIES, {}))  # Each is named `key@index of its user`.
        for key, usual_tensor in state.copies.items():
            name = key[2]
            if name in stored:
                self._plan.copies.pop(usual_tensor, None)
                self._take(key, state.tensors[key], stored.pop(name), parameter_key(key))
            else:
                matched.keys[key] = name.rpartition("@")[0]
            matched.elsewhere.add(name.rpartition("@")[0])
        lost = []
        for name in stored:
            matched.elsewhere.add(f"{COPIES}:{name}")
            weight, _, index = name.rpartition("@")
            if not any(stage.has_later_use(index) for stage in state.model.stages):
                lost.append(weight)
        if lost:
            self._plan.warnings.append(
                f"In {self._plan.path}, a later pipeline stage has its own values of "
                f"{some_of(lost)}. This job takes the first's."
            )

    def _take(
        self,
        key: TensorKey,
        live: LiveTensor,
        tensor: Tensor | None,
        saved_key: str,
        variable: object = None,
    ) -> None:
        """Plan the copy of `tensor` into `live`, or note why it cannot be made."""
        name = display_key(key)
        part = None if tensor is None else fitted(tensor, live, name)
        if isinstance(part, Tensor):
            self._matched.keys[key] = saved_key
            self._plan.add(name, part, live, variable)
            return
        self._matched.fresh.add(key)
        if isinstance(part, Misfit):
            where = "as the global size of the shards" if live.share else "in the model"
            self._refuse(name, f"{part.in_file} in the file, {part.in_model} {where}")
        else:
            self._refuse(name, "only in the model")

    def _refuse(self, name: str, cause: str) -> None:
        is_excused = self._options.may_start_fresh(name)
        (self._excused if is_excused else self._plan.problems).append(f"{name}  {cause}")


def _weights_to_resume(state: State, contents: Contents) -> Weights:
    """Evaluation takes averaged weights, and training goes on from the trained ones."""
    if state.trains or AVERAGED in state.layers or AVERAGED in state.extras:
        weights = contents.trained_weights() or contents.weights
    else:
        weights = contents.weights
    if weights.framework == "torch":
        return contents.in_paddle_layout(layer for _, layer in state.model.layers) or weights
    return weights


def _is_stored_as_it_is(tensor: Tensor | None, live: LiveTensor) -> bool:
    if type(tensor) is not FileTensor or live.share is not None:
        return False
    return tensor.shape == live.shape and tensor.dtype == live.dtype
