import collections
import os
import shutil
import sys
from pathlib import Path

import pytest
from device import simulated
from hypothesis import HealthCheck, settings
from systems.posix_only import pytest_pycollect_makemodule, pytest_runtest_setup  # noqa: F401

from ppckpt.concurrency import thread_count

os.environ.setdefault("OMP_NUM_THREADS", "1")
if simulated.in_use():  # It has no kernel that makes a strided tensor contiguous.
    os.environ.setdefault("FLAGS_use_stride_kernel", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Spread the whole suite over the cores. Named files, `-n` and `--pdb` are left alone."""
    is_whole_suite = config.args_source is not pytest.Config.ArgsSource.ARGS
    is_worker = hasattr(config, "workerinput")
    if is_whole_suite and not is_worker and getattr(config.option, "numprocesses", 0) is None:
        # One more than the cores, since many tests wait for a server or for another rank.
        config.option.numprocesses = 0 if config.option.usepdb else min(thread_count() + 1, 6)
    if getattr(config.option, "numprocesses", None) and config.option.dist == "no":
        config.option.dist = "loadfile"  # A file's tests share costly fixtures.
        config.option.loadscopereorder = False
    return (yield)


def pytest_collection_modifyitems(config, items):
    """Start the files with the most slow tests first, so that the workers end together."""
    if hasattr(config, "workerinput"):
        slow = collections.Counter(item.path for item in items if item.get_closest_marker("slow"))
        items.sort(key=lambda item: -slow[item.path])


@pytest.fixture(scope="session")
def samples():
    """Files that other programs wrote, which are not ours to ship."""
    folder = os.environ.get("PPCKPT_SAMPLES")
    if not folder:
        pytest.skip("PPCKPT_SAMPLES does not name a folder of sample files")
    return Path(folder)


@pytest.fixture(scope="session")
def device_env(tmp_path_factory):
    """Environment variables that put a child process on the simulated accelerator."""
    if simulated.in_use():
        return {"CUSTOM_DEVICE_ROOT": os.environ["CUSTOM_DEVICE_ROOT"]}
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("The simulated accelerator needs Linux and g++")
    folder = tmp_path_factory.mktemp("device")
    simulated.build(folder)
    return {"CUSTOM_DEVICE_ROOT": str(folder)}


@pytest.fixture(autouse=True)
def _back_to_dygraph():
    yield
    if "paddle" in sys.modules:
        sys.modules["paddle"].disable_static()
