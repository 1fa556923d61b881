"""A checkpoint of a parallel job goes to PyTorch as that of the plain model does."""

import numpy as np
import pytest
from cli.command_line import run
from ranks import jobs, recorded
from ranks.layouts import ranks_of

import ppckpt

pytestmark = pytest.mark.slow


def to_torch(source):
    target = source.parent / f"{source.name}.pth"
    result = run("convert", source, target, "--to", "torch")
    return ppckpt.open_checkpoint(target).weights(), result.err


@pytest.mark.parametrize("layout", ["pipeline2+tensor2", "p_g_os2", "auto_tensor3"])
def test_every_stage_and_shard_has_its_layers_kind(on_ranks, tmp_path, layout):
    options = {"family": "stages"} if "pipeline" in layout else {}
    on_ranks(ranks_of(layout), jobs.train_and_save, layout, tmp_path / "run", **options)
    saved, (written, _) = (
        ppckpt.open_checkpoint(tmp_path / "run").weights(),
        to_torch(tmp_path / "run"),
    )
    linear = [key for key in saved if key.endswith(("up.weight", "down.weight"))]
    assert linear and written.keys() == saved.keys()
    for key in linear:
        np.testing.assert_array_equal(written[key], saved[key].T, key)


def test_each_stage_keeps_its_original_names_through_a_resume(on_ranks, tmp_path):
    on_ranks(1, jobs.train_and_save, "plain", tmp_path / "plain", family="stages")
    original, _ = to_torch(tmp_path / "plain")
    original = {key.replace(".up.", ".fc1."): value for key, value in original.items()}
    on_ranks(2, recorded.load_save_and_resume, "pipeline2", original, tmp_path)
    written, warnings = to_torch(tmp_path / "second")
    assert written.keys() == original.keys() and not warnings
    for key, value in original.items():
        np.testing.assert_array_equal(written[key], value, key)
