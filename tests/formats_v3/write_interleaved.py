"""How the checkpoints here were written: python write_interleaved.py, with tests/ on the path.

They stand for what users have on disk, so never write them again.
"""

import json
import shutil
from contextlib import closing
from pathlib import Path

from ranks import split_jobs
from ranks.forked import Forker

HERE = Path(__file__).parent

if __name__ == "__main__":
    with closing(Forker()) as on_ranks:
        losses = {
            "listed": on_ranks(2, split_jobs.save_fused, "tensor2", HERE / "listed")[0],
            "packed": on_ranks(
                4, split_jobs.save_fused, "tensor2+v2_2", HERE / "packed", packs=True
            )[0],
        }
    for name in losses:
        shutil.rmtree(HERE / name / ".ppckpt")
    (HERE / "next_losses.json").write_text(json.dumps(losses) + "\n")
