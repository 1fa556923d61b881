"""Stored checkpoints of format 3 go on in an unsplit model as their own jobs went on."""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from ranks.split_jobs import resume_fused

import ppckpt
from ppckpt.formats import manifest, packed

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["listed", "packed"])
def test_a_stored_checkpoint_with_a_fused_weight_resumes(name):
    assert json.loads((HERE / name / "step-2.manifest.json").read_text())["version"] == 3
    ppckpt.open_checkpoint(HERE / name).verify()
    ((losses, _, _),) = resume_fused("plain", [HERE / name], declares=False)
    expected = json.loads((HERE / "next_losses.json").read_text())[name]
    np.testing.assert_allclose(losses, expected, 1e-5)


def _fused(fields):
    return next(entry for entry in fields["sharded"] if entry["key"] == ["weights", "fused.weight"])


def _misplace_the_pieces(fields):
    split = fields["splits"][_fused(fields)["split"]]
    split["steps"] = packed._deflate([[0] * split["length"]] * 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: _fused(fields)["interleaving"]["runs"].pop(), "parts of a fused weight"),
        (lambda fields: _fused(fields)["interleaving"].update(axis=2), "damaged"),
        (lambda fields: _fused(fields)["ranks"].update(steps="AAAA"), "damaged"),
        (lambda fields: _fused(fields)["ranks"].update(length=1), "listed twice, or not at all"),
        (_misplace_the_pieces, "there is a gap"),
    ],
)
def test_a_manifest_that_does_not_add_up_is_refused(tmp_path, change, message):
    file = shutil.copytree(HERE / "packed", tmp_path / "run") / "step-2.manifest.json"
    fields = json.loads(file.read_text())
    del fields["checksum"]
    change(fields)
    file.write_bytes(manifest.dump_checksummed(fields))
    with pytest.raises(ppckpt.CorruptCheckpointError, match=message):
        ppckpt.open_checkpoint(tmp_path / "run/step-2").weights()


def test_a_save_refuses_a_manifest_that_no_reader_would_take(tmp_path, monkeypatch):

    monkeypatch.setattr(manifest, "MAX_BYTES", 100)
    with pytest.raises(ppckpt.SaveError, match="was not saved: its manifest would have"):
        ppckpt.save_model(paddle.nn.Linear(1, 1), None, tmp_path)
    assert not list(tmp_path.glob("latest*"))
