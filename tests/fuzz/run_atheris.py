"""Fuzz every parser with coverage guidance. The first byte of an input chooses the parser.

    pip install atheris
    PYTHONPATH=tests python tests/fuzz/run_atheris.py -max_total_time=300

Arguments go to libFuzzer. Give the path of a saved crash to replay it.
"""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ppckpt"]):
    from fuzz.targets import TARGETS, build


def main():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        targets = [build(name, scratch) for name in TARGETS]
        corpus = Path(scratch) / "corpus"
        corpus.mkdir()
        for index, target in enumerate(targets):
            (corpus / str(index)).write_bytes(bytes([index]) + target.seed)

        def run_one(data):
            if data:
                targets[data[0] % len(targets)].run(data[1:])

        arguments = [sys.argv[0], "-timeout=30", "-rss_limit_mb=1500", *sys.argv[1:]]
        replays = any(Path(argument).is_file() for argument in sys.argv[1:])
        atheris.Setup(arguments if replays else [*arguments, str(corpus)], run_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
