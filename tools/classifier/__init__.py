"""The image classifier that train.py, eval.py and export_model.py run: data, networks, steps."""

import zlib  # noqa: F401  Paddle 2.6 crashes zlib unless zlib is loaded first.
