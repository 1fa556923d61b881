"""What a weight is to its layer, which decides its name and its layout in PyTorch.

Only matrices and a few oddly named weights have a kind. All others are alike in both frameworks.
Checkpoints store these words, so they must not change.
"""

from collections.abc import Collection, Mapping

LINEAR = "linear"  # [inputs, outputs], which PyTorch stores transposed.
EMBEDDING = "embedding"  # One row for each token, in both frameworks.
PLAIN = "plain"  # Any other matrix that both lay out alike.
SCALE = "scale"  # PyTorch calls it `weight`, as in InstanceNorm and PReLU.
CELL = "cell"  # An RNN's weight under its cell's key. PyTorch lists only its other key.
GAIN = "gain "  # The `weight_g` of `weight_norm`, followed by its axis in PyTorch.
UNKNOWN = "unknown "  # A matrix, followed by the class of its layer.

Kinds = Mapping[str, str]  # By a model's keys.

_STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}
# What `torch.nn.utils.parametrizations` calls the parts of a normalised weight.
_SPECTRAL_NORM = {"weight_orig": "original", "weight_u": "0._u", "weight_v": "0._v"}
_WEIGHT_NORM = {"weight_g": "original0", "weight_v": "original1"}


def is_known(kind: str | None) -> bool:
    return kind is not None and not kind.startswith(UNKNOWN)


def layer_class(kind: str | None) -> str:
    """Return the class of the layer that holds a matrix of an unknown kind, for a message."""
    return (kind or "").removeprefix(UNKNOWN) or "no layer"


def gain_axis(kind: str | None) -> int | None:
    return int(kind.removeprefix(GAIN)) if kind and kind.startswith(GAIN) else None


def torch_key(key: str, kind: str | None) -> str:
    """Return the key that the same layer has in PyTorch."""
    layer, dot, name = key.rpartition(".")
    return layer + dot + ("weight" if kind == SCALE else _STATISTICS.get(name, name))


def spell_as_torch(keys: Collection[str], kinds: Kinds, stored: Collection[str]) -> dict[str, str]:
    """Return each key as a PyTorch file spells it. A name that the file uses stays as it is."""
    stored_names = {key.rpartition(".")[2] for key in stored}
    spelt = {}
    for key in keys:
        layer, dot, name = key.rpartition(".")
        parts = _WEIGHT_NORM if f"{layer}{dot}weight_g" in keys else _SPECTRAL_NORM
        if name in stored_names:
            spelt[key] = key
        elif name in parts:
            spelt[key] = f"{layer}{dot}parametrizations.weight.{parts[name]}"
        else:
            spelt[key] = torch_key(key, kinds.get(key))
    return spelt
