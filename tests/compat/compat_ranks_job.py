"""One rank's part in test_compat_ranks.py: `save` or `resume`, then the folder."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import pytest
from heads import Face, Reid, StaticFace

from ppckpt import ConfigError, list_checkpoints
from ppckpt.compat import deepspeech, fastreid, insightface, paddleclas, paddleocr

CLASSES = 10


def place():
    return int(os.getenv("PADDLE_TRAINER_ID", "0")), int(os.getenv("PADDLE_TRAINERS_NUM", "1"))


def face_checkpoint(folder, source=None):
    return insightface.Checkpoint(*place(), 4, CLASSES, folder, source, 2)


def save(folder):
    rank, world_size = place()
    face, checkpoint = Face(CLASSES, *place()).train(), face_checkpoint(folder / "face")
    for epoch in range(4):
        time.sleep(0.3 * (rank == 2))  # Rank 0 is ready to prune while this one has yet to write.
        checkpoint.save(*face.parts, epoch=epoch)
        assert list_checkpoints(folder / "face")[-1].name == str(epoch)
    face_checkpoint(folder / "face-weights").save(*face.parts, for_train=False)
    with pytest.raises(ConfigError, match=f"this process is rank {rank} of {world_size}"):
        insightface.Checkpoint(0, 2, 4, CLASSES, folder / "never").save(*Face(CLASSES, 0, 2).parts)

    reid = Reid(CLASSES, place()).train()
    checkpointer = fastreid.PfcCheckpointer(
        reid.head, folder / "reid", save_to_disk=rank == 0, **reid.checkpointables
    )
    periodic = fastreid.PfcPeriodicCheckpointer(checkpointer, 1, 9)
    periodic.step(0)
    reid.fill(3)
    checkpointer.save(f"softmax_weight_0001_rank_{rank:02d}")
    checkpointer.tag_last_checkpoint(f"softmax_weight_0000_rank_{rank:02d}.pth")

    net = face.backbone
    if rank == 0:
        paddleocr.save_model(net, None, folder / "ocr", None, prefix="latest", epoch=1)
    paddleclas.save_model(net, None, {"epoch": rank}, folder / "clas", prefix="latest")
    deepspeech.save_parameters(folder / "speech", rank, net)

    face_checkpoint(folder / "static").save(StaticFace(CLASSES, *place()).train().program, epoch=7)


def resume(folder):
    face = Face(CLASSES, *place())
    meta = face_checkpoint(folder / "face", folder / "face" / "3").load(*face.parts)
    assert (meta["epoch"], meta["pretrain_world_size"], face.scheduler.last_epoch) == (3, 3, 1)
    assert np.array_equal(face.weight(), -face.part)
    assert np.array_equal(face.velocity(), face.part)
    face.train()

    face = Face(CLASSES, *place())
    loader = face_checkpoint(folder, folder / "face-weights" / "0")
    assert loader.load(face.backbone, face.classifier, for_train=False) == {}
    assert np.array_equal(face.weight(), -face.part)

    reid = Reid(CLASSES, place())
    checkpointer = fastreid.PfcCheckpointer(reid.head, folder / "reid", **reid.checkpointables)
    assert checkpointer.resume_or_load("") == {"epoch": 0}
    assert reid.holds(-1) and reid.scheduler.last_epoch == 1
    assert np.array_equal(reid.velocity(), reid.part)
    checkpointer.load(folder / "reid" / "softmax_weight_0001")
    assert reid.holds(3)

    if samples := os.getenv("PPCKPT_SAMPLES"):
        resume_originals(Path(samples) / "sharded", folder)

    static = StaticFace(CLASSES, *place())
    assert face_checkpoint(folder, folder / "static").load(static.program)["epoch"] == 7
    assert np.array_equal(static.weight(), -static.part)
    assert np.array_equal(static.velocity(), static.part)
    paddle.disable_static()


def resume_originals(samples, folder):
    face, expected = (
        Face(CLASSES, *place()),
        np.load(samples / "arcface-dygraph-3ranks/expected.npz"),
    )
    face_checkpoint(folder, samples / "arcface-dygraph-3ranks/0").load(*face.parts)
    assert np.array_equal(face.weight(), expected["weight"][:, face.span])
    assert np.array_equal(face.velocity(), expected["velocity"][:, face.span])

    reid, expected = Reid(CLASSES, place()), np.load(samples / "fastreid-3ranks/expected.npz")
    fastreid.PfcCheckpointer(reid.head, samples / "fastreid-3ranks").resume_or_load("")
    assert np.array_equal(reid.head.weight.numpy(), expected["weight"][reid.span])
    assert np.array_equal(reid.head.weight_mom.numpy(), expected["momentum"][reid.span])


if __name__ == "__main__":
    {"save": save, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
