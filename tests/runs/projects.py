"""Writes a run as each project does. `python projects.py WRITER FOLDER` runs a project's code.

Each writer trains one small job for three epochs of two steps. The `like_` ones need only Paddle.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import pickle
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

EPOCHS, STEPS = 3, 6


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = paddle.nn.Conv2D(3, 2, 1)

    def forward(self, x):
        return self.conv(x)


class Job:
    def __init__(self, net=Net):
        self.model, self.ema = net(), net()
        self.scheduler = paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)
        self.optimizer = paddle.optimizer.AdamW(self.scheduler, parameters=self.model.parameters())

    def epochs(self):
        for epoch in range(1, EPOCHS + 1):
            for _ in range(STEPS // EPOCHS):
                self.model(paddle.rand([1, 3, 2, 2])).square().mean().backward()
                self.optimizer.step()
                self.optimizer.clear_grad()
                self.scheduler.step()
            yield epoch

    def state(self):
        slots = self.optimizer._accumulators["moment1"]
        return {
            "weights": {key: value.numpy() for key, value in self.model.state_dict().items()},
            "ema": {key: value.numpy() for key, value in self.ema.state_dict().items()},
            "moments": [slots[parameter.name].numpy() for parameter in self.model.parameters()],
            "rate": self.scheduler.last_epoch,
        }


SCALER = {"scale": np.array([512.0], "float32"), "incr_count": 1, "decr_count": 0}


def save(folder, files):
    for name, value in files.items():
        paddle.save(value, str(folder / name))


def both(job, prefix):
    return {
        f"{prefix}.pdparams": job.model.state_dict(),
        f"{prefix}.pdopt": job.optimizer.state_dict(),
    }


def like_detection(job, folder):
    for epoch in job.epochs():
        name = "model_final" if epoch == EPOCHS else epoch - 1
        files = {
            f"{name}.pdparams": job.ema.state_dict(),
            f"{name}.pdema": job.model.state_dict(),
            f"{name}.pdopt": {**job.optimizer.state_dict(), "last_epoch": epoch},
        }
        save(folder / "yolo", files)


def like_segmentation(job, folder):
    for epoch in job.epochs():
        files = {**both(job, "model"), "ema_model.pdparams": job.ema.state_dict()}
        save(folder / f"iter_{2 * epoch}", files)
        save(folder / "best_model", {"model.pdparams": job.model.state_dict()})


def like_science(job, folder):
    for epoch in job.epochs():
        for name in (f"epoch_{epoch}", "latest"):
            files = {
                f"{name}.pdstates": {"metric": 1 / epoch, "epoch": epoch},
                f"{name}.pdscaler": SCALER,
                f"{name}.pdeqn": {"heat": {"0": paddle.ones([1])}},
                f"{name}_ema.pdparams": job.ema.state_dict(),
            }
            save(folder / "checkpoints", both(job, name) | files)


def like_paddlex(job, folder):
    for epoch in job.epochs():
        for name in (f"epoch_{epoch}", "latest"):
            states = {"metric": 0.5, "epoch": epoch}
            save(folder / name, {**both(job, name), f"{name}.pdstates": states})
            (folder / name / f"{name}.info.json").write_text(json.dumps(states))
            (folder / name / "inference").mkdir(exist_ok=True)
            (folder / name / "inference" / "inference.yml").write_text("Global: {}")


def like_nlp(job, folder):
    for epoch in job.epochs():
        files = {
            "model_state.pdparams": job.model.state_dict(),
            "optimizer.pdopt": job.optimizer.state_dict(),
            "scheduler.pdparams": job.scheduler.state_dict(),
            "scaler.pdparams": SCALER,
            "rng_state.pth": {"python": (3, (1, 2), None)},
        }
        save(folder / f"checkpoint-{2 * epoch}", files)
        state = {"epoch": float(epoch), "global_step": 2 * epoch, "max_steps": STEPS}
        (folder / f"checkpoint-{2 * epoch}" / "trainer_state.json").write_text(json.dumps(state))
    save(folder, {"model_state.pdparams": job.model.state_dict()})


def like_unified(job, folder):
    """PaddleNLP's unified checkpoint: safetensors with an index, and slots by their key."""
    from safetensors.numpy import save_file

    like_nlp(job, folder)
    last = folder / f"checkpoint-{STEPS}"
    weights, slots = job.state()["weights"], {}
    for key, parameter in job.model.state_dict().items():
        for name, slot in job.optimizer.state_dict().items():
            if name.startswith(f"{parameter.name}_"):
                slots[f"{key}/{name.removeprefix(parameter.name + '_')}"] = slot.numpy()
    for stem, tensors in (("model", weights), ("optimizer", slots)):
        part = f"{stem}-00001-of-00001.safetensors"
        save_file(tensors, last / part, {"format": "np"})
        index = {"weight_map": dict.fromkeys(tensors, part)}
        (last / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    (last / "model_state.pdparams").unlink()
    (last / "optimizer.pdopt").unlink()


def like_fit(job, folder):
    """Here the project is Paddle itself, so this is its own code."""
    model = paddle.Model(job.model)
    model.prepare(job.optimizer, paddle.nn.MSELoss())
    data = paddle.io.TensorDataset([paddle.rand([2, 3, 2, 2]), paddle.rand([2, 2, 2, 2])])
    model.fit(data, epochs=EPOCHS, save_dir=str(folder), verbose=0)


def detection(job, folder):
    from ppdet.engine.callbacks import Checkpointer

    class Config(dict):
        __getattr__ = dict.get

    config = Config(save_dir=str(folder), filename="yolo", epoch=EPOCHS, snapshot_epoch=1)
    trainer = types.SimpleNamespace(
        cfg=config, model=job.ema, optimizer=job.optimizer, use_ema=True
    )
    for epoch in job.epochs():
        status = {"mode": "train", "epoch_id": epoch - 1, "weight": job.model.state_dict()}
        Checkpointer(trainer).on_epoch_end(status)


class Segmenter(Net):
    def forward(self, x):
        return [self.conv(x)]


def segmentation(job, folder):
    from paddleseg.core import train

    class Loss(paddle.nn.Layer):
        def forward(self, logits, labels):
            return logits.square().mean()

    class Images(paddle.io.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            image = np.random.rand(3, 2, 2).astype("float32")
            return {"img": image, "label": np.eye(2, dtype="int64")}

    losses = {"types": [Loss()], "coef": [1]}
    options = {"iters": STEPS, "batch_size": 1, "save_interval": 2, "losses": losses}
    with mock.patch("paddle.flops"):  # It fails under NumPy 2, after the last save.
        train(job.model, Images(), optimizer=job.optimizer, save_dir=str(folder), **options)


def science(job, folder):
    from ppsci.utils import logger, save_load

    logger.init_logger()
    scaler = types.SimpleNamespace(state_dict=lambda: SCALER)
    equation = paddle.nn.ParameterList([paddle.create_parameter([1], "float32")])
    heat = types.SimpleNamespace(learnable_parameters=equation, state_dict=equation.state_dict)
    for epoch in job.epochs():
        for name in (f"epoch_{epoch}", "latest"):
            metric = {"metric": 1 / epoch, "epoch": epoch}
            parts = (job.model, job.optimizer, metric, scaler, str(folder), name, {"heat": heat})
            save_load.save_checkpoint(*parts, ema_model=job.ema)


class Regressor(Net):
    def forward(self, x, labels=None):
        return (self.conv(x).square().mean(),)


def _with_trainer(trainer, job, folder, **options):
    data = [{"x": np.random.rand(3, 2, 2).astype("float32")} for _ in range(STEPS // EPOCHS)]

    class Data(paddle.io.Dataset):
        __len__, __getitem__ = data.__len__, data.__getitem__

    arguments = trainer.TrainingArguments(
        str(folder),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=1,
        save_steps=2,
        device="cpu",
        report_to=["none"],
        disable_tqdm=True,
        **options,
    )
    optimizers = (job.optimizer, job.scheduler)
    trainer.Trainer(job.model, args=arguments, train_dataset=Data(), optimizers=optimizers).train()


def nlp(job, folder):
    from paddlenlp import trainer

    _with_trainer(trainer, job, folder)


def formers(job, folder):
    from paddleformers import trainer

    _with_trainer(
        trainer, job, folder, save_checkpoint_format="flex_checkpoint", amp_master_grad=False
    )


def speech(job, folder):
    updater = _module("paddlespeech", "t2s.training.updaters.standard_updater").StandardUpdater
    updater = updater(job.model, job.optimizer, [None] * (STEPS // EPOCHS))
    for epoch in job.epochs():
        updater.state.epoch, updater.state.iteration = epoch, 2 * epoch
    folder.mkdir()
    updater.save(folder / f"snapshot_iter_{STEPS}.pdz")


def like_speech(job, folder):
    list(job.epochs())
    parts = {"main_params": job.model.state_dict(), "main_optimizer": job.optimizer.state_dict()}
    save(folder, {f"snapshot_iter_{STEPS}.pdz": {"epoch": EPOCHS, "iteration": STEPS, **parts}})


def gan(job, folder):
    model = types.SimpleNamespace(
        nets={"netG": job.model, "netD": job.ema}, optimizers={"optimG": job.optimizer}
    )
    trainer = types.SimpleNamespace(
        local_rank=0, by_epoch=True, iters_per_epoch=2, weight_interval=2, model=model
    )
    trainer.output_dir, save = str(folder), _module("ppgan", "engine.trainer").Trainer.save
    for epoch in job.epochs():
        save(trainer, 2 * epoch, "weight", keep=-1)
        save(trainer, 2 * epoch)


def like_gan(job, folder):
    """It pickles bare arrays, without the variables' names, and calls the step `epoch`."""

    def bare(owner):
        items = owner.state_dict().items()
        return {key: v.numpy() if isinstance(v, paddle.Tensor) else v for key, v in items}

    list(job.epochs())
    folder.mkdir()
    nets = {"netG": bare(job.model), "netD": bare(job.ema)}
    whole = {**nets, "epoch": STEPS, "optimG": bare(job.optimizer)}
    for name, value in (("weight", nets), ("checkpoint", whole)):
        (folder / f"epoch_{EPOCHS}_{name}.pdparams").write_bytes(pickle.dumps(value, 2))


def paddlex2(job, folder):
    model = _module("paddlex", "cv.models.base").BaseModel("classifier")
    sys.modules["paddlex"].__version__ = "2.1.0"
    model.net, model.optimizer, model.init_params = job.model, job.optimizer, {"size": (2, 2)}
    for epoch in job.epochs():
        model.completed_epochs, model.eval_metrics = epoch, {"acc1": np.float32(0.5)}
        model.save_model(str(folder / f"epoch_{epoch}"))
    model.save_model(str(folder / "best_model"))


def like_paddlex2(job, folder):
    list(job.epochs())
    save(folder / "best_model", both(job, "model"))
    (folder / "best_model" / "model.yml").write_text(
        "_Attributes: {eval_metrics: {acc1: 0.5}}\n"
        f"_init_params: {{size: !!python/tuple [2, 2]}}\ncompleted_epochs: {EPOCHS}\n"
    )


def _module(project, name):
    """One real module of a project whose other modules need much that no save calls."""
    path = Path(importlib.util.find_spec(project).origin).parent
    real = {f"{project}.{name}", "ppgan.utils.filesystem", "paddlespeech.t2s.training.updater"}

    class OnlyTheReal(Unneeded):
        def find_spec(self, name, _, target=None):
            if name in real:
                file = path.joinpath(*name.split(".")[1:]).with_suffix(".py")
                return importlib.util.spec_from_file_location(name, file)
            is_left_out = name.partition(".")[0] in (project, "paddleslim", "timer")
            return (
                importlib.machinery.ModuleSpec(name, self, is_package=True) if is_left_out else None
            )

    sys.meta_path.insert(0, OnlyTheReal())
    return importlib.import_module(f"{project}.{name}")


class Unneeded(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the packages that the projects import and that no save calls."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in UNNEEDED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[], __version__="9", Dataset=Unneeded)

    def exec_module(self, module):
        pass


UNNEEDED = {
    *("aistudio_sdk", "cv2", "datasets", "fastapi", "imageio", "jieba", "meshio", "multiprocess"),
    *("omegaconf", "pkg_resources", "pycocotools", "pydantic", "pyevtk", "scipy", "sentencepiece"),
    *("seqeval", "sklearn", "skopt", "sympy"),
}
NETS = {segmentation: Segmenter, nlp: Regressor, formers: Regressor}

if __name__ == "__main__":
    writer, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    if writer is nlp:  # It wants an older one than PaddleFormers does.
        UNNEEDED.add("huggingface_hub")
    sys.meta_path.insert(0, Unneeded())
    job = Job(NETS.get(writer, Net))
    writer(job, folder / "run")
    (folder / "state").write_bytes(pickle.dumps(job.state()))
