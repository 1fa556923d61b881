"""Stored checkpoints in pieces open whole, and resume into an unwrapped model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from ranks.jobs import plain_state

import ppckpt
from ppckpt.formats.manifest import dump_checksummed

HERE = Path(__file__).parent


# The first release wrote the second, from a tensor-parallel model whose Shards were declared.
@pytest.mark.parametrize(("name", "version"), [("pieces", 2), ("version_1_with_prefix", 1)])
def test_a_stored_checkpoint_in_pieces_resumes(name, version):
    assert json.loads((HERE / name / "step-2.manifest.json").read_text())["version"] == version
    checkpoint, expected = ppckpt.open_checkpoint(HERE / name), np.load(HERE / "expected.npz")
    checkpoint.verify()
    assert len(checkpoint.weights()) == 5
    tolerance = 0 if version == 2 else 1e-4  # That one was trained apart.
    weights = {key.removeprefix("_layers."): value for key, value in checkpoint.weights().items()}
    state = plain_state(HERE / name)
    assert state.keys() == set(expected)
    for key, values in (*weights.items(), *state.items()):
        np.testing.assert_allclose(values, expected[key], atol=tolerance, rtol=0, err_msg=key)


def _shift_a_range(fields):
    next(flat for split in fields["splits"] for _, _, flat in split if flat)[1] -= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_shift_a_range, "there is a gap"),
        (lambda fields: fields["sharded"][0]["ranks"].pop(), "damaged"),
        (lambda fields: fields["sharded"][0].update(split=99), "damaged"),
        (lambda fields: fields["splits"][0][0][0].append(0), "other axes"),
        (lambda fields: fields.update(version=4), "reads up to 3. Upgrade"),
    ],
)
def test_a_manifest_whose_pieces_do_not_fit_is_refused(tmp_path, change, message):
    manifest = shutil.copytree(HERE / "pieces", tmp_path / "run") / "step-2.manifest.json"
    fields = json.loads(manifest.read_text())
    del fields["checksum"]
    change(fields)
    manifest.write_bytes(dump_checksummed(fields))
    with pytest.raises(ppckpt.CheckpointError, match=message):
        ppckpt.open_checkpoint(tmp_path / "run/step-2").weights()
