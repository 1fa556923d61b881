"""The parts of tools/benchmark.py."""

import zlib  # noqa: F401  Paddle 2.6 crashes zlib unless zlib is loaded first.
