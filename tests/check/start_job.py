"""Does for a forked Python what `sitecustomize` does for a new one, and then runs a script."""

import runpy
import sys

if __name__ == "__main__":
    if "ppckpt.check.startup" not in sys.modules:  # On Paddle 2, ranks are not forked.
        from ppckpt.check.startup import install

        install()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
