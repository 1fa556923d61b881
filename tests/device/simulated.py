"""A simulated accelerator, on which real Paddle tensors live off the CPU.

Paddle's CPU wheels load plug-ins for custom devices, and `sim.cc` is one. With CUSTOM_DEVICE_ROOT
naming its folder, "sim:0" is the default device and "sim:1" exists too. `amp.decorate` and
`GradScaler` are really on there. Each stream is a thread, and a copy reads its source at the end of
its time, so a missing wait shows as wrong data. The current device belongs to the thread, and
it counts the copies and events that CUDA would refuse for being on another device's stream.

It has no kernels: Paddle runs each operation on the CPU and copies across the link. Dygraph
training in float32 gives the CPU's losses, there is no float16 matmul, and static programs do not
train. It has no pinned memory and no collectives.

    python tests/device/simulated.py FOLDER && CUSTOM_DEVICE_ROOT=FOLDER pytest tests/engine
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

LIBRARY = "libsim.so"


def build(folder):
    """Compile it against this Python's Paddle."""
    paddle = importlib.util.find_spec("paddle").submodule_search_locations[0]
    Path(folder).mkdir(parents=True, exist_ok=True)
    source, target = Path(__file__).with_name("sim.cc"), Path(folder, LIBRARY)
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", f"-I{paddle}/include"]
    subprocess.run(["g++", *flags, source, "-o", target], check=True)


def in_use():
    return Path(os.environ.get("CUSTOM_DEVICE_ROOT", "-"), LIBRARY).exists()


def _library():
    return ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY)))


def require_current_device(patch):
    """Make a copy to the host raise unless its source's device is current, as it does on CUDA.

    The plug-in cannot tell, since for a custom device Paddle switches to the source's first.
    """
    import paddle

    copy, cpu, library = paddle.Tensor.copy_, paddle.Tensor.cpu, _library()

    def check(source):
        place = source.place
        if place.is_custom_place() and place.custom_device_id() != library.sim_current_device():
            raise RuntimeError("Source place and context place do not match")

    def checked_copy(target, source, *args):
        if target._is_initialized() and target.place.is_cpu_place():
            check(source)
        return copy(target, source, *args)

    def checked_cpu(source):
        check(source)
        return cpu(source)

    patch.setattr(paddle.Tensor, "copy_", checked_copy)
    patch.setattr(paddle.Tensor, "cpu", checked_cpu)


class Device:
    """The plug-in's counters and settings, as attributes.

    `bytes_to_host`, `bytes_to_device` and `allocated_bytes` count. Allocations past
    `capacity_bytes` fail. `link_bytes_per_second` slows copies to and from the host, unless 0.
    `streams` counts those made, and `broken_rules` the calls that would have failed on CUDA.
    """

    def queue_step(self, seconds):
        """Occupy the current stream for that long, or until `step_is_queued` is set to 0."""
        import paddle

        stream = paddle.device.current_stream().stream_base.raw_stream
        _library().sim_queue_step(ctypes.c_void_p(stream), ctypes.c_double(seconds))

    def __getattr__(self, name):
        return self._variable(name).value

    def __setattr__(self, name, value):
        self._variable(name).value = value

    @staticmethod
    def _variable(name):
        kind = ctypes.c_double if name == "link_bytes_per_second" else ctypes.c_long
        return kind.in_dll(_library(), f"sim_{name}")


if __name__ == "__main__":
    build(sys.argv[1])
