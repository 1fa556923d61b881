"""Works out what one source of pretrained weights can give a model. Nothing is changed yet."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ppckpt.errors import MismatchError, some_of
from ppckpt.formats.foreign.paddleocr_static import is_older_lstm
from ppckpt.load.labels import Relabelling, plan_relabelling
from ppckpt.load.matching import Match, match
from ppckpt.load.plan import Misfit, Plan, fitted
from ppckpt.load.request import Request
from ppckpt.load.source import OpenSource
from ppckpt.load.split_models import Completion
from ppckpt.runtime import recording
from ppckpt.runtime.layer_kinds import kinds_of
from ppckpt.runtime.live import LiveTensor
from ppckpt.runtime.model import Model, describe_model, is_layer
from ppckpt.runtime.state import State
from ppckpt.tensors import Tensor, reshaped, same_dtype
from ppckpt.weights import kinds
from ppckpt.weights.attention import find_projections
from ppckpt.weights.hub_config import config_beside
from ppckpt.weights.origins import Origin, bring_in, transposed
from ppckpt.weights.torch_layout import TorchLayout


@dataclass
class Offer:
    """What one source gives, by the model's keys."""

    plan: Plan
    match: Match
    taken: dict[str, None] = field(default_factory=dict)  # An ordered set, like the next two.
    transposed: dict[str, None] = field(default_factory=dict)
    relabelled: dict[str, int] = field(default_factory=dict)  # How many values start afresh.
    mismatched: dict[str, tuple[str, str]] = field(default_factory=dict)
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    new_labels: list[str] = field(default_factory=list)


def make_offer(source: OpenSource, state: State, request: Request) -> Offer:
    """Match the source's tensors, fit them to the model, and verify their bytes."""
    weights = Completion(source.contents, state.model).weights(source.weights)
    return _OfferBuilder(source._replace(weights=weights), state, request).build()


class _OfferBuilder:
    def __init__(self, source: OpenSource, state: State, request: Request) -> None:
        self._source, self._request = source, request
        self._stored = source.weights.tensors
        self._framework = request.framework or source.weights.framework
        self._target = state.model
        self._model = self._model_to_match(state)
        self._kinds = {} if self._framework == "paddle" else kinds_of(self._model)
        torch_kinds = self._kinds if self._framework == "torch" else None
        self._match = match(source.weights, self._model, request, source.name, torch_kinds)
        self._offer = Offer(Plan(source.name), self._match)

    def build(self) -> Offer:
        if self._framework == "unknown":
            self._framework = self._guess_framework()
        elif self._framework == "torch":
            self._match.notes.append("Read as PyTorch weights.")
        origins = self._find_origins()
        if self._model is not self._target:
            origins = self._to_programs_keys(origins)
        weights = self._target.weights
        tensors = {
            key: bring_in(origin, self._stored, weights[key].whole_shape)
            for key, origin in origins.items()
        }
        relabelling = plan_relabelling(self._source, self._target, tensors, self._request)
        self._offer.new_labels = relabelling.new_labels
        self._match.notes += relabelling.notes
        self._match.warnings += relabelling.warnings
        self._take_all(tensors, origins, relabelling)
        if not self._offer.taken and (self._model.weights or not self._model.stages):
            raise self._nothing_fits()
        self._offer.plan.actions.append(self._plan_origins(origins))
        self._offer.plan.verify("Put one of them in ignore (Global.ignore_params).")
        return self._offer

    def _model_to_match(self, state: State) -> Model:
        """Return the model, or for PyTorch's keys the Layer that built a static Program."""
        layer = getattr(state.program, "layer", None)
        if self._framework != "paddle" and is_layer(layer) and not self._request.by_name:
            return describe_model(layer)
        if self._framework == "torch" and state.model.by_variable:
            raise MismatchError(
                f"{self._source.name} holds PyTorch weights, and a static Program does not tell "
                "which of them belong to Linear layers. Set `program.layer` to the Layer that "
                "built it."
            )
        return state.model

    def _guess_framework(self) -> str:
        """Tell the framework of an unmarked file by the Linear layers that are not square."""
        shapes = [
            (self._stored[stored_key].shape, self._model.weights[key].whole_shape)
            for key, stored_key in self._match.pairs.items()
            if self._kinds.get(key) == kinds.LINEAR
        ]
        telling = [(stored, wanted) for stored, wanted in shapes if wanted != wanted[::-1]]
        as_paddle = sum(stored == wanted for stored, wanted in telling)
        as_torch = sum(stored == wanted[::-1] for stored, wanted in telling)
        framework, name = ("torch", "PyTorch") if as_torch > as_paddle else ("paddle", "Paddle")
        if bool(as_paddle) != bool(as_torch):
            self._match.notes.append(
                f"Read as {name} weights, going by the shapes of the Linear layers."
            )
        elif shapes:
            self._match.warnings.append(
                f"The file does not say which framework wrote it, and {name} was assumed. To "
                "settle how Linear layers are read, pass framework='torch' or framework='paddle' "
                "(Global.pretrained_framework)."
            )
        return framework

    def _find_origins(self) -> dict[str, Origin]:
        """Decide how each weight is made from the file's tensors."""
        pairs, weights = self._match.pairs, self._model.weights
        if self._framework != "torch":
            origins = {key: Origin((stored_key,)) for key, stored_key in pairs.items()}
            return origins | self._find_projections(lambda stored_key: False)
        layout = TorchLayout(self._stored)
        origins = {
            key: layout.origin_of(key, self._kinds.get(key), weights[key].whole_shape, stored_key)
            for key, stored_key in pairs.items()
        }
        origins |= self._find_projections(layout.has_outputs_first)
        self._match.notes += layout.notes()
        self._match.warnings += layout.warnings()
        return origins

    def _find_projections(self, is_transposed: Callable[[str], bool]) -> dict[str, Origin]:
        """Split or fuse Q, K and V, and count the tensors that this uses as matched."""
        found, weights = self._match, self._model.weights
        missing = {name: (key, weights[key].whole_shape) for key, name in found.sought.items()}
        spare = {self._request.renamed(key): key for key in found.unexpected}
        projections = find_projections(
            missing, spare, self._stored, is_transposed, self._request.qkv_groups
        )
        used = {key for origin in projections.origins.values() for key in origin.keys}
        found.unexpected = [key for key in found.unexpected if key not in used]
        found.pairs |= {key: " + ".join(each.keys) for key, each in projections.origins.items()}
        found.notes += projections.notes()
        if projections.order_unknown:
            found.warnings.append(projections.advice("qkv_groups (Global.pretrained_qkv_groups)"))
        return projections.origins

    def _to_programs_keys(self, origins: dict[str, Origin]) -> dict[str, Origin]:
        """Go from the keys of a Program's Layer to the Program's own, which are variable names."""
        variables = {
            key: live.name
            for key, live in self._model.weights.items()
            if live.name in self._target.weights
        }
        found = self._match
        self._match = self._offer.match = replace(
            found,
            scope=[variables[key] for key in found.scope if key in variables],
            pairs={variables[key]: name for key, name in found.pairs.items() if key in variables},
            ignored=[variables.get(key, key) for key in found.ignored],
        )
        return {variables[key]: origin for key, origin in origins.items() if key in variables}

    def _take_all(
        self, tensors: dict[str, Tensor], origins: dict[str, Origin], relabelling: Relabelling
    ) -> None:
        own_parts = []
        for key, tensor in tensors.items():
            live, is_transposed = self._target.weights[key], origins[key].is_transposed
            if self._match.by_variable and is_older_lstm(key):
                turned = _from_older_lstm(tensor, live, asked=bool(self._request.by_name))
                is_transposed = turned is not tensor and len(turned.shape) == 2
                tensor = turned
            stored_dtype = tensor.dtype
            if live in relabelling.moves:
                tensor = relabelling.apply(tensor, live, key)
                self._offer.relabelled[key] = relabelling.fresh_values(live)
            target = live
            if _is_this_ranks_part(tensor, live):
                target = LiveTensor(live.tensor)  # As if it were whole.
                own_parts.append(key)
            is_taken = self._take(key, tensor, target, is_transposed)
            if is_taken and not same_dtype(stored_dtype, live.dtype):
                self._offer.cast[key] = (stored_dtype, live.dtype)
        if own_parts:
            self._match.warnings.append(
                f"The file has only one rank's part of {some_of(own_parts)}, and it was taken to "
                "be this rank's. Each rank must then load its own file."
            )

    def _take(self, key: str, tensor: Tensor, target: LiveTensor, is_transposed: bool) -> bool:
        """Add the tensor to the plan and return True, or note why it does not fit."""
        offer, live, stored_key = self._offer, self._target.weights[key], self._match.pairs[key]
        part = fitted(tensor, target, f"{stored_key} in {self._source.name}", casts=True)
        if isinstance(part, Misfit):
            is_shape = part.in_file != tensor.dtype
            remark = " (transposed)" if is_transposed and is_shape else ""
            offer.mismatched[key] = (part.in_file + remark, part.in_model)
            return False
        offer.taken[key] = None
        if is_transposed:
            offer.transposed[key] = None
        offer.plan.add(key, part, live, stored_key)
        return True

    def _plan_origins(self, origins: dict[str, Origin]) -> Callable[[], None]:
        """Return the action by which the model remembers the names of its weights in PyTorch."""
        source, weights, taken = self._source, self._target.weights, self._offer.taken
        if self._framework != "torch":
            pairs = {key: self._match.pairs[key] for key in taken}
            return recording.plan_origins(self._target, source.contents, source.weights, pairs)
        by_tensor: dict[LiveTensor, Origin] = {}
        for key, origin in origins.items():
            # A new head goes out under the old one's name, if its layout is known.
            is_unknown = self._kinds.get(key, "").startswith(kinds.UNKNOWN)
            if key not in taken and is_unknown:
                continue
            if key in self._offer.mismatched or key in self._offer.relabelled:
                origin = origin._replace(was_resized=True)
            if tied := by_tensor.get(weights[key]):
                if tied.fusion or origin.keys[0] in tied.keys:
                    continue
                origin = tied._replace(keys=tied.keys + origin.keys)
            by_tensor[weights[key]] = origin
        config = config_beside(source.contents)
        return lambda: recording.set_origins(by_tensor, config)

    def _nothing_fits(self) -> MismatchError:
        lines = [f"No tensor of {self._source.name} fits this model, so nothing would be loaded."]
        if self._offer.mismatched:
            shapes = (
                f"{key} {in_file} in the file, {in_model} in the model"
                for key, (in_file, in_model) in self._offer.mismatched.items()
            )
            lines.append("  " + some_of(shapes, 3, "; "))
        lines.append(f"  the file has   {some_of(map(repr, self._stored), 4)}")
        lines.append(f"  the model has  {some_of(map(repr, self._match.scope), 4)}")
        if self._match.ignored:
            lines.append(f"  ignore leaves out {len(self._match.ignored)}")
        lines += self._match.warnings
        lines.append(
            "Check that the weights are for this architecture. To match other names, use rename "
            "(Global.rename_params) or by_name (Global.load_static_weights)."
        )
        return MismatchError("\n".join(lines))


def _is_this_ranks_part(stored: Tensor, live: LiveTensor) -> bool:
    """Whether the file is one that `paddle.save` wrote on a rank of a tensor-parallel job."""
    share = live.share
    if share is None or share.is_declared or share.region.flat:
        return False
    return stored.shape == live.shape and live.shape != live.whole_shape


def _from_older_lstm(stored: Tensor, live: LiveTensor, *, asked: bool) -> Tensor:
    """Drop the axes of length 1 and transpose, if that fits. A square matrix only if `asked`."""
    if stored.shape == live.whole_shape and not asked:
        return stored
    turned = transposed(reshaped(stored, tuple(length for length in stored.shape if length != 1)))
    return turned if turned.shape == live.whole_shape else stored
