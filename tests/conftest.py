import os
import sys
import zlib  # noqa: F401  Paddle 2.6 crashes zlib unless zlib is loaded first.
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples():
    """Files that other programs wrote, which are not ours to ship."""
    folder = os.environ.get("PPCKPT_SAMPLES")
    if not folder:
        pytest.skip("PPCKPT_SAMPLES does not name a folder of sample files")
    return Path(folder)


@pytest.fixture(autouse=True)
def _back_to_dygraph():
    yield
    if "paddle" in sys.modules:
        sys.modules["paddle"].disable_static()
