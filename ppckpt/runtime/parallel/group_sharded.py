"""`group_sharded_parallel`. Levels os and os_g split the slots, and p_g_os the weights too."""

import functools
from typing import Any

from ppckpt.errors import ConfigError
from ppckpt.runtime.parallel.shares import Trained, constant, everyone, flat_parameter, peers_across
from ppckpt.storage import Span

SLICE = "slice@"  # Begins the name under which the optimizer knows a slice of a parameter.


def by_parameter(wrapper: Any) -> list[Trained]:
    """Levels os and os_g give all of a parameter's slots to one rank."""
    _refuse_offload(wrapper.offload)
    replicas, owners = peers_across(wrapper._group.ranks), wrapper.param2rank
    return [
        Trained(p, replicas, constant(p) if owners[p.name] == wrapper._rank else None)
        for p in wrapper._local_params
    ]


def by_range(model: Any, parameters: list[Any]) -> list[Trained]:
    """Level p_g_os cuts each large parameter into equal ranges. Small ones are on every rank."""
    _refuse_offload(model._offload)
    replicas = peers_across(model._group.ranks)
    return [
        Trained(p, replicas, functools.partial(_slice_of, p, span), span)
        if (span := range_of(model, p))
        else Trained(p, everyone(), constant(p))
        for p in parameters
    ]


def range_of(model: Any, parameter: Any) -> Span | None:
    ranges = model._param2buffer.get(parameter.name)
    return ranges and ranges[model._rank]


def slice_of(tensor: Any) -> Any:
    """Where a weight's values are, if not in itself. Every forward pass replaces this tensor."""
    return getattr(tensor, "fw_storage", None)


def _slice_of(parameter: Any, span: Span) -> Any:
    values = slice_of(parameter)
    if values is None:  # It is gathered. The optimizer looks only at the name, shape and type.
        return type(parameter)([span[1] - span[0]], parameter.dtype, name=SLICE + parameter.name)
    return flat_parameter(SLICE + parameter.name, values)


def _refuse_offload(offload: bool) -> None:
    if offload:
        raise ConfigError(
            "group_sharded_parallel(offload=True) keeps master weights outside the optimizer's "
            "slots, where ppckpt does not save or load them. Turn offload off."
        )
