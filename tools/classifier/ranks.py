"""What the trainer needs under `paddle.distributed.launch`."""

from typing import Any

import paddle
from google.protobuf.descriptor import FieldDescriptor
from paddle import distributed
from paddle.distributed import fleet

import ppckpt


def start_fleet(**degrees: int) -> None:
    if paddle.__version__.startswith("2.") and not hasattr(FieldDescriptor, "label"):
        raise ppckpt.ConfigError(
            "Paddle 2's Fleet does not work with this protobuf. Run `pip install 'protobuf<7'`."
        )
    strategy = fleet.DistributedStrategy()
    if degrees:
        strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, **degrees}
    fleet.init(is_collective=True, strategy=strategy)


def use_legacy_ir() -> None:
    """Fleet's collective mode rewrites programs, and knows only the legacy IR."""
    if paddle.framework.in_pir_mode():
        paddle.pir_utils.OldIrGuard().__enter__()  # For the rest of the process.


def averaging(optimizer: Any) -> Any:
    """A static optimizer whose `minimize` averages the ranks' gradients."""
    if not fleet_has_rings():
        return GlooOptimizer(optimizer)
    start_fleet()
    return fleet.distributed_optimizer(optimizer)


def fleet_has_rings() -> bool:
    """Fleet connects static programs through NCCL and its like, and refuses a CPU."""
    return paddle.get_device() != "cpu"


class GlooOptimizer:
    """Fleet's averaging, for CPUs. All ranks start from one seed, so from the same weights."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._ranks = distributed.get_world_size()
        core = paddle.base.core
        core.CommContextManager.create_gloo_comm_context(
            core.create_or_get_global_tcp_store(), "0", distributed.get_rank(), self._ranks
        )

    def minimize(self, loss: Any) -> None:
        pairs = self._optimizer.backward(loss / self._ranks)
        summing = {"ring_id": 0, "reduce_type": int(distributed.ReduceOp.SUM)}
        append, previous = loss.block.append_op, None
        for _, gradient in pairs:
            if previous is not None:
                # In turn: each rank's executor may run independent operations in any order.
                append(
                    type="depend",
                    inputs={"X": gradient, "Dep": previous},
                    outputs={"Out": gradient},
                )
            append(
                type="all_reduce", inputs={"x": gradient}, outputs={"out": gradient}, attrs=summing
            )
            previous = gradient
        self._optimizer.apply_gradients(pairs)
