"""The parts of tools/benchmark.py."""

import logging
import zlib  # noqa: F401  Paddle 2.6 crashes zlib unless zlib is loaded first.

# Paddle turns INFO on for every logger, and a line for each save would bury the tables.
logging.getLogger("ppckpt").setLevel(logging.WARNING)
