"""Published models, fine-tuned in Paddle and taken back to timm and Transformers.

`.ci/pytorch` runs these. They download 400 MB through `huggingface_hub`.
"""

import os

import numpy as np
import paddle
import pytest
from cli.command_line import run
from formats.foreign_files import run_torch
from paddle import nn
from pretrained.pretrained_models import LoraLinear, holding

import ppckpt

RESNET, GPT = "hf://timm/resnet18.a1_in1k", "hf://distilbert/distilgpt2"
TOLERANCE = 1e-4

# PyPI's torchvision cannot load its operators beside a PyTorch for the CPU, and then fails to
# import. No model here uses them, so it is enough to declare them.
IMPORTS = """
import importlib.metadata, os, sys, numpy, torch
if "+cpu" in torch.__version__ and "+cpu" not in importlib.metadata.version("torchvision"):
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
os.chdir(sys.argv[1])
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("PPCKPT_REAL_MODELS"), reason=".ci/pytorch runs it"),
]


def fine_tune(model, loss_of, folder, rate):
    """Take three steps, and save the run and a plain file beside it."""
    trained = [weight for weight in model.parameters() if not weight.stop_gradient]
    optimizer = paddle.optimizer.Adam(rate, parameters=trained)
    model.train()
    for _ in range(3):
        loss_of().backward()
        optimizer.step()
        optimizer.clear_grad()
    model.eval()
    with ppckpt.Checkpointer(folder / "run", model) as checkpointer:
        checkpointer.save(step=3)
    paddle.save(model.state_dict(), str(folder / "plain.pdparams"))


def check_outputs(path, expected):
    for name, outputs in np.load(path).items():
        difference = np.abs(outputs - expected).max()
        print(f"{name}: largest difference {difference:.1e}")
        assert difference < TOLERANCE, name


TIMM_SCRIPT = """
import timm
from safetensors.torch import load_file
models = {"folder": timm.create_model("local-dir:folder", pretrained=True)}
for name, state in [
    ("pth", torch.load("w.pth", weights_only=True)),
    ("safetensors", load_file("w.safetensors")),
    ("pattern", load_file("like.safetensors")),
]:
    models[name] = timm.create_model("resnet18")
    models[name].load_state_dict(state, strict=True)
images = torch.from_numpy(numpy.load("images.npy"))
with torch.no_grad():
    numpy.savez("outputs.npz", **{name: model.eval()(images) for name, model in models.items()})
"""


def test_timms_resnet18_comes_back_fine_tuned(tmp_path):
    paddle.seed(0)
    model, images = holding(backbone=paddle.vision.models.resnet18()), paddle.randn([4, 3, 64, 64])
    ppckpt.load_pretrained(model, RESNET, strict=True)
    model.eval()
    before = model(images).numpy()
    classes = paddle.arange(4)
    fine_tune(model, lambda: nn.functional.cross_entropy(model(images), classes), tmp_path, 1e-4)
    after = model(images).numpy()
    assert np.abs(after - before).max() > 0.1
    for target in ("w.pth", "w.safetensors", "folder"):
        assert not run("convert", tmp_path / "run", tmp_path / target, "--to", "torch").err
    plain, like = tmp_path / "plain.pdparams", tmp_path / "like.safetensors"
    assert not run("convert", plain, like, "--to", "torch", "--like", RESNET).err
    np.save(tmp_path / "images.npy", images.numpy())
    run_torch(IMPORTS + TIMM_SCRIPT, tmp_path)
    check_outputs(tmp_path / "outputs.npz", after)


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(768), nn.LayerNorm(768)
        self.attn = nn.MultiHeadAttention(768, 12)
        self.linear1, self.linear2 = nn.Linear(768, 3072), nn.Linear(3072, 768)

    def forward(self, x, mask):
        x = x + self.attn(self.ln_1(x), attn_mask=mask)
        return x + self.linear2(nn.functional.gelu(self.linear1(self.ln_2(x)), approximate=True))


class Gpt(nn.Layer):
    """GPT-2 in Paddle's own layers, which keep Q, K and V apart."""

    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.h = nn.LayerList([Block() for _ in range(6)])
        self.ln_f = nn.LayerNorm(768)

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.wte(tokens) + self.wpe(paddle.arange(length))
        for block in self.h:
            x = block(x, paddle.triu(paddle.full([length, length], -1e9, x.dtype), 1))
        return paddle.matmul(self.ln_f(x), self.wte.weight, transpose_y=True)


def precise_logits(model, tokens):
    """They are near -100, where float32's own rounding would use up most of the tolerance."""
    model.to(dtype="float64")
    with paddle.no_grad():
        logits = model(tokens).numpy()
    model.to(dtype="float32")
    return logits


GPT_KEYS = {"attn.c_proj": "attn.out_proj", "mlp.c_fc": "linear1", "mlp.c_proj": "linear2"}
TRANSFORMERS_SCRIPT = """
import peft
from transformers import AutoModelForCausalLM
tokens = torch.from_numpy(numpy.load("tokens.npy"))
torch.set_grad_enabled(False)

def logits(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.double()(tokens).logits

numpy.savez("outputs.npz", folder=logits("folder"), pattern=logits("like"))
original = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
numpy.savez("original.npz", original=original.double()(tokens).logits)

torch.manual_seed(0)
options = dict(r=2, lora_alpha=5, fan_in_fan_out=True, init_lora_weights=False)
config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], **options)
adapted = peft.get_peft_model(original.float(), config)
adapted.save_pretrained("adapter")
merged = adapted.merge_and_unload().state_dict()
numpy.savez("merged.npz", **{key: merged[key] for key in merged if ".h.0." in key})
"""


def test_distilgpt2_comes_back_with_lora_merged(tmp_path):
    paddle.seed(0)
    model, tokens = Gpt(), paddle.to_tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]])
    masks = r"\.attn\.(masked_)?bias$"
    ppckpt.load_pretrained(model, GPT, rename=GPT_KEYS, ignore=masks, strict=True)
    before = precise_logits(model, tokens)
    for weight in model.parameters():
        weight.stop_gradient = True
    for attention in (block.attn for block in model.h):
        attention.q_proj, attention.v_proj = map(LoraLinear, (attention.q_proj, attention.v_proj))

    def loss():
        return nn.functional.cross_entropy(model(tokens)[0, :-1], tokens[0, 1:])

    fine_tune(model, loss, tmp_path, 1e-3)
    after = precise_logits(model, tokens)
    assert np.abs(after - before).max() > 1
    options = ["--to", "torch", "--merge-lora", "--shard-size", "200MB"]
    assert not run("convert", tmp_path / "run", tmp_path / "folder", *options).err
    assert (tmp_path / "folder" / "model.safetensors.index.json").is_file()
    options += ["--like", GPT, "--lora-scale", 1.5]
    options += [f"--rename={ours}={theirs}" for theirs, ours in GPT_KEYS.items()]
    run("convert", tmp_path / "plain.pdparams", tmp_path / "like", *options)
    np.save(tmp_path / "tokens.npy", tokens.numpy())
    run_torch(IMPORTS + TRANSFORMERS_SCRIPT, tmp_path)
    check_outputs(tmp_path / "original.npz", before)
    check_outputs(tmp_path / "outputs.npz", after)

    options = ["--merge-lora", "--base", GPT, "--select", r"\.h\.0\."]
    run("convert", tmp_path / "adapter", tmp_path / "merged.safetensors", *options)
    merged = ppckpt.open_checkpoint(tmp_path / "merged.safetensors").weights()
    for key, expected in np.load(tmp_path / "merged.npz").items():
        np.testing.assert_allclose(merged[key], expected, atol=1e-6, err_msg=key)
