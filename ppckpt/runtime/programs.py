"""The variables of a static Program, under PIR and under the legacy IR."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle

_LEGACY_PROGRAM = paddle.base.framework.Program
_VarType = paddle.base.core.VarDesc.VarType
_DENSE = getattr(_VarType, "DENSE_TENSOR", None) or _VarType.LOD_TENSOR


class Variables(NamedTuple):
    """Names of persistable variables, split as `paddle.static.save` splits them."""

    parameters: list[str]
    others: list[str]
    use_order: list[str]  # The parameters, as the forward pass first uses them.
    frozen: list[str]


# Walking a large program takes longer than a snapshot of its weights.
_known: weakref.WeakKeyDictionary[Any, tuple[int, Variables]] = weakref.WeakKeyDictionary()


def is_program(value: Any) -> bool:
    return isinstance(value, _LEGACY_PROGRAM | paddle.base.libpaddle.pir.Program)


def variables(program: Any) -> Variables:
    """The Program's persistable variables. It is walked again only once its size has changed."""
    legacy = isinstance(program, _LEGACY_PROGRAM)
    block = program.global_block()
    size = len(block.ops) + len(block.vars) if legacy else program.num_ops()
    with contextlib.suppress(KeyError):
        if _known[program][0] == size:
            return _known[program][1]
    found = _legacy_variables(program) if legacy else _pir_variables(program)
    _known[program] = size, found
    return found


def _legacy_variables(program: Any) -> Variables:
    kept = {v.name: v for v in program.list_vars() if v.persistable and v.type == _DENSE}
    parameters = {
        name: None for name, v in kept.items() if isinstance(v, paddle.base.framework.Parameter)
    }
    used = (
        name
        for op in program.global_block().ops
        # A control-flow op lists its inputs in no particular order.
        if not (op._is_backward_op() or op._is_optimize_op() or op.has_attr("sub_block"))
        for name in op.input_arg_names
    )
    return Variables(
        list(parameters),
        [name for name in kept if name not in parameters],
        [name for name in dict.fromkeys(used) if name in parameters],
        [name for name in parameters if kept[name].stop_gradient or not kept[name].trainable],
    )


def _pir_variables(program: Any) -> Variables:
    parameters: dict[str, bool] = {}  # Whether each is frozen.
    others: dict[str, None] = {}
    for value in program.list_vars():
        if value.persistable:
            origin = value.get_defining_op().name()
            if origin == "builtin.parameter":
                parameters[value.name] = value.stop_gradient
            elif origin == "pd_op.data":
                others[value.name] = None
    return Variables(
        list(parameters),
        list(others),
        list(dict.fromkeys(_pir_uses(program))),
        [name for name in parameters if parameters[name]],
    )


def _pir_uses(program: Any) -> Iterator[str]:
    """The parameters that the forward pass reads, in order."""
    for op in program.global_block().ops:
        if op.name().endswith("_grad"):
            return
        for value in op.operands_source():
            origin = value.get_defining_op() if value.initialized() else None
            if origin is not None and origin.name() == "builtin.parameter":
                yield value.name
