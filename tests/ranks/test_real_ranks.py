import os
import pickle
import subprocess

import forked_python
import numpy as np
import pytest
import sharded_job
from ranks_launcher import launch
from sharded_job import WHOLE, Job, values

import ppckpt

pytestmark = pytest.mark.slow


def run(ranks, directory, *scenarios, succeeds=True, **variables):
    logs, command = directory / "logs", [sharded_job.__file__, directory, *scenarios]
    if ranks == 1:
        return forked_python.run(command, check=True)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    launcher = launch(command, ranks, logs, env=os.environ | variables, **quiet)
    try:
        status = launcher.wait(300)
    finally:
        launcher.terminate()
    output = "\n".join(log.read_text()[-3000:] for log in sorted(logs.glob("workerlog.*")))
    assert (status == 0) == succeeds, output


def assert_whole(path, step):
    checkpoint = ppckpt.open_checkpoint(path)
    checkpoint.verify()
    weights = checkpoint.weights()
    assert checkpoint.step == step and weights.keys() == WHOLE.keys()
    for key in WHOLE:
        assert np.array_equal(weights[key], values(key, 10 * step))
    moments = [value for name, value in checkpoint.optimizer().items() if "moment1" in name]
    assert sorted(m.shape for m in moments) == sorted(shape for shape, _ in WHOLE.values())


def test_shards_go_from_any_number_of_ranks_to_any_other(tmp_path):
    run(3, tmp_path, "save", "fine_tune", "each_rank_gets_its_own_state", "resume_and_save_again")
    for mode in ("dygraph", "static"):
        found = [checkpoint.name for checkpoint in ppckpt.list_checkpoints(tmp_path / mode)]
        assert found == ["step-2", "step-3", "latest"]
        replicated = pickle.loads((tmp_path / mode / "latest.pdparams").read_bytes())
        assert replicated.keys() & WHOLE.keys() == {"shared"}
        own = [pickle.loads(f.read_bytes()) for f in (tmp_path / mode).glob("latest.pdrank*")]
        with_moments = 3 * sum(values(key, 0).size for key in WHOLE if key != "shared")
        assert sum(shard.size for rank in own for shard in rank["shards"]) == with_moments
    for step, ranks in enumerate([2, 1, 4], 5):
        run(ranks, tmp_path, "resume_and_save_again")
        for mode in ("dygraph", "static"):
            assert_whole(tmp_path / mode, step)
            assert len(list((tmp_path / mode).glob("latest.pdrank*"))) == ranks
    unsharded = Job("dygraph")
    unsharded.checkpointer(tmp_path / "dygraph", shards=None).restore()
    unsharded.assert_holds(7)


def test_all_ranks_succeed_or_fail_together(tmp_path):
    run(2, tmp_path, "refusals", "only_one_rank_finds_damage", "save_model_without_shards")
    assert [c.name for c in ppckpt.list_checkpoints(tmp_path / "refusals")] == ["step-1"]
    assert not [path for path in (tmp_path / "refusals/.ppckpt").iterdir() if path.is_dir()]
    assert [c.name for c in ppckpt.list_checkpoints(tmp_path / "plain")] == ["alone", "all"]


@pytest.mark.parametrize("dies", ["1 write_indexed", "1 send_receipt", "0 assemble"])
def test_a_killed_rank_leaves_the_previous_checkpoint_as_the_newest(tmp_path, dies):
    run(2, tmp_path, "one_rank_is_killed", succeeds=False, DIES=dies)
    directory = tmp_path / "dygraph"
    assert [path for path in (directory / ".ppckpt").iterdir() if path.is_dir()]
    assert_whole(directory, 1)
    job = Job("dygraph")
    with job.checkpointer(directory) as checkpointer:
        checkpointer.restore()
        job.assert_holds(1)
        job.fill(3)
        checkpointer.save("latest", step=3)
    assert_whole(directory, 3)
    assert os.listdir(directory / ".ppckpt") == ["writer.lock"]


def test_a_rank_that_writes_for_a_minute_does_not_trip_gloo(tmp_path):
    run(2, tmp_path, "one_rank_is_slow")
    assert_whole(tmp_path, 1)
