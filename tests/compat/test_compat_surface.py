"""What each drop-in module offers, and that `ppckpt.init_model` resumes the projects' runs."""

import importlib
import inspect
import subprocess
import sys

import originals
import pytest
from rigs import Rig, assert_same

import ppckpt
from ppckpt.compat import deepspeech, nvidia, paddleclas, paddleclas_static, paddleocr

PARAMETERS = {
    "paddleocr": {
        "init_model": "config model logger optimizer lr_scheduler",
        "load_dygraph_pretrain": "model logger path load_static_weights",
        "load_model": "config model optimizer model_type ema",
        "load_pretrained_params": "model path",
        "save_model": "args kwargs",
    },
    "paddleclas": {
        "init_model": "global_config net optimizer loss ema",
        "load_dygraph_pretrain": "model pretrained_path",
        "save_model": "net optimizer metric_info model_path ema model_name prefix loss "
        "save_student_model",
        "save_model_info": "model_info save_path prefix",
    },
    "paddleclas_static": {
        "init_model": "global_config program exe",
        "load_params": "exe prog path ignore_params",
        "save_model": "program model_path epoch_id prefix",
    },
    "nvidia": {
        "init_ckpt": "path_to_ckpt program exe",
        "init_pretrained": "path_to_pretrained program",
        "init_program": "args program exe",
        "load_params": "prog path ignore_params",
        "save_model": "program model_path epoch_id prefix",
    },
    "deepspeech": {
        "load_parameters": "model optimizer checkpoint_dir checkpoint_path",
        "save_parameters": "checkpoint_dir iteration model optimizer",
    },
    "insightface": {
        "Checkpoint": "rank world_size embedding_size num_classes model_save_dir checkpoint_dir "
        "max_num_last_checkpoint"
    },
    "fastreid": {
        "PfcCheckpointer": "model save_dir save_to_disk checkpointables",
        "PfcPeriodicCheckpointer": "checkpointer period max_epoch",
    },
}


@pytest.mark.parametrize("project", PARAMETERS)
def test_a_module_offers_exactly_its_projects_calls(project):
    module = importlib.import_module(f"ppckpt.compat.{project}")
    offered = {
        n: " ".join(inspect.signature(getattr(module, n)).parameters) for n in module.__all__
    }
    assert offered == PARAMETERS[project]


def test_importing_the_modules_does_not_import_paddle():
    code = f"import sys; from ppckpt.compat import {', '.join(PARAMETERS)}; print(*sys.modules)"
    assert "paddle" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def ocr_prefix(number):
    return "latest" if number == 10 else f"iter_epoch_{number}"


WRITERS = {
    "paddleocr": lambda rig, to, n: originals.paddleocr(rig, to, ocr_prefix(n), epoch=n),
    "paddleclas": lambda rig, to, n: originals.paddleclas(rig, to, f"epoch_{n}", epoch=n, metric=1),
    "paddleclas_static": lambda rig, to, n: originals.static(rig, to, n, "ppcls"),
    "nvidia": lambda rig, to, n: originals.static(rig, to, n, "resnet_50_paddle"),
    "deepspeech": originals.deepspeech,
    "compat.paddleocr": lambda rig, to, n: paddleocr.save_model(
        *rig.parts, to, None, {}, prefix="best_accuracy" if n == 9 else ocr_prefix(n), epoch=n
    ),
    "compat.paddleclas": lambda rig, to, n: paddleclas.save_model(
        rig.model, [rig.optimizer], {"epoch": n}, to, prefix="best_model" if n == 9 else "latest"
    ),
    "compat.paddleclas_static": lambda rig, to, n: paddleclas_static.save_model(rig.model, to, n),
    "compat.nvidia": lambda rig, to, n: nvidia.save_model(rig.model, to, n, "resnet_50_paddle"),
    "compat.deepspeech": lambda rig, to, n: deepspeech.save_parameters(to, n, *rig.parts),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_the_top_level_init_model_resumes_the_run_directory(tmp_path, writer):
    mode = "static" if writer.endswith(("static", "nvidia")) else "dygraph"
    rig = Rig(mode)
    for number in (2, 9, 10):
        WRITERS[writer](rig.train(number), tmp_path, number)
    unbroken = rig.train(11, 12).weights()
    for config in ({"checkpoints": tmp_path}, {"auto_resume": True, "save_model_dir": tmp_path}):
        resumed = Rig(mode)
        progress = ppckpt.init_model({"Global": config}, *resumed.parts)
        counts_steps = writer.endswith("deepspeech")
        assert progress["start_epoch"] == (1 if counts_steps else 11)
        assert progress["global_step"] == (10 if counts_steps else 0)
        assert_same(resumed.train(11, 12).weights(), unbroken)
