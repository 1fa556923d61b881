"""Lays runs out as each project does, with nothing but Paddle's own calls."""

import pickle

import paddle


def paddleocr(rig, folder, prefix, **states):
    paddle.save(rig.model.state_dict(), f"{folder}/{prefix}.pdparams")
    paddle.save(rig.optimizer.state_dict(), f"{folder}/{prefix}.pdopt")
    (folder / f"{prefix}.states").write_bytes(pickle.dumps(states, 2))


def paddleclas(rig, folder, prefix, **metric_info):
    paddle.save(rig.model.state_dict(), f"{folder}/{prefix}.pdparams")
    paddle.save([rig.optimizer.state_dict()], f"{folder}/{prefix}.pdopt")
    paddle.save(metric_info, f"{folder}/{prefix}.pdstates")


def static(rig, folder, epoch, prefix):
    paddle.static.save(rig.model, f"{folder}/{epoch}/{prefix}")


def deepspeech(rig, folder, step):
    paddle.save(rig.model.state_dict(), f"{folder}/step-{step}.pdparams")
    paddle.save(rig.optimizer.state_dict(), f"{folder}/step-{step}.pdopt")
    with open(folder / "checkpoint", "a") as record:
        record.write(f"model_checkpoint_path:step-{step}\n")
