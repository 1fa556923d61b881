"""The files of weights that a hooked trainer writes beside its checkpoints."""

import paddle
from paddle import nn

import ppckpt
from ppckpt.hooks.folders import Folder


def test_a_copy_of_the_weights_records_the_labels_and_stays_paddles_own(tmp_path):
    old, new = (nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)) for _ in range(2))
    path, folder = tmp_path / "best_model/model.pdparams", Folder(tmp_path)
    folder.publish([folder.prepare_copy(path, old.state_dict(), 1, ["cat", "dog", "bee"])])
    assert (paddle.load(str(path))["1.weight"] == old[1].weight).all()

    ppckpt.load_pretrained(new, path, labels=["bee", "cat", "dog"])
    assert (new[1].weight.numpy() == old[1].weight.numpy()[:, [2, 0, 1]]).all()
