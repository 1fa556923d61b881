"""Tiny Llamas of PaddleNLP and PaddleFormers. Each test needs its package, and no network."""

import numpy as np
import paddle
import pytest
from cli.command_line import run

import ppckpt

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 16,  # As wide as the model, so that the head is square too.
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}


def logits(model):
    model.eval()
    return model(input_ids=paddle.to_tensor([[3, 1, 4, 15, 9]]))[0].numpy()


def save(model, folder):
    with ppckpt.Checkpointer(folder, model) as checkpointer:
        checkpointer.save(step=1)
    return folder


def test_paddleformers_takes_a_folder_in_pytorchs_layout(tmp_path):
    formers = pytest.importorskip("paddleformers.transformers")
    config = formers.LlamaConfig(**SIZES, _attn_implementation="eager", fuse_rms_norm=False)
    model = formers.LlamaForCausalLM(config)
    config.save_pretrained(str(tmp_path))
    options = ["--to", "torch", "--config", tmp_path / "config.json"]
    assert not run("convert", save(model, tmp_path / "run"), tmp_path / "out", *options).err
    loaded = formers.LlamaForCausalLM.from_pretrained(
        str(tmp_path / "out"), dtype="float32", config=config
    )
    np.testing.assert_allclose(logits(loaded), logits(model), atol=1e-5)


@pytest.fixture
def llama():
    nlp = pytest.importorskip("paddlenlp.transformers")
    return lambda **options: nlp.LlamaForCausalLM(nlp.LlamaConfig(**SIZES, **options))


def test_paddlenlps_fused_projection_goes_head_by_head(llama, tmp_path):
    source, fused = llama(), llama(fuse_attention_qkv=True)
    run("convert", save(source, tmp_path / "source"), tmp_path / "w.pth", "--to", "torch")
    original = ppckpt.open_checkpoint(tmp_path / "w.pth").weights()
    assert (original["lm_head.weight"] == source.lm_head.weight.numpy().T).all()
    ppckpt.load_pretrained(fused, tmp_path / "w.pth", qkv_groups=2, strict=True)
    np.testing.assert_allclose(logits(fused), logits(source), atol=1e-5)


@pytest.mark.parametrize("writer", ["ppckpt", "paddlenlp"])
def test_paddlenlps_lora_merges(llama, tmp_path, writer):
    peft = pytest.importorskip("paddlenlp.peft")
    base, merged = llama(), llama()
    options = ["--base", save(base, tmp_path / "base")] if writer == "paddlenlp" else []
    config = peft.LoRAConfig(target_modules=[".*q_proj", ".*up_proj"], r=2, lora_alpha=5)
    model = peft.LoRAModel(base, config)
    model.mark_only_lora_as_trainable()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.set_value(paddle.randn(weight.shape))
    if writer == "ppckpt":
        save(model, tmp_path / "lora")
    else:
        model.save_pretrained(str(tmp_path / "lora"))
    run("convert", tmp_path / "lora", tmp_path / "w.pdparams", "--merge-lora", *options)
    ppckpt.load_pretrained(merged, tmp_path / "w.pdparams", strict=True)
    np.testing.assert_allclose(logits(merged), logits(model), atol=1e-4)
