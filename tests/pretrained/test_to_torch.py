"""`ppckpt convert --to torch` and `--merge-lora`."""

import gc
import json
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest
import safetensors.numpy
from cli.command_line import fail_to_move, files_in, run
from formats.foreign_files import assert_same, run_torch, write_torch
from paddle import nn
from pretrained.pretrained_models import (
    Attention,
    LoraLinear,
    Matmul,
    Net,
    holding,
    random_array,
    randomized,
    saved,
    values,
)
from pretrained.test_pretrained_pytorch import as_pytorch

import ppckpt
from ppckpt import load_pretrained
from ppckpt.runtime import recording


def save(model, folder, optimizer=None):
    with ppckpt.Checkpointer(folder, model, optimizer) as checkpointer:
        checkpointer.save("latest", step=1)
    return folder


def convert(source, *options, target=None, status=0):
    """Return the tensors that were written, and the messages."""
    target = target or source.parent / "out.safetensors"
    result = run("convert", source, target, "--force", *options, status=status)
    return None if status else ppckpt.open_checkpoint(target).weights(), result.err


def to_torch(source, *options, **keywords):
    return convert(source, "--to", "torch", *options, **keywords)


def torch_state(model):
    state = as_pytorch(model)
    del state["norm.num_batches_tracked"]
    return state


@pytest.mark.parametrize("name", ["w.safetensors", "w.pth", "folder"])
def test_a_run_goes_to_pytorchs_names_and_layout(tmp_path, name):
    model, again = randomized(Net()), Net()
    written, _ = to_torch(save(model, tmp_path / "run"), target=tmp_path / name)
    assert_same(written, torch_state(model))
    load_pretrained(again, tmp_path / name, strict=True)
    assert_same(values(again), values(model))


@pytest.mark.slow
def test_converting_imports_neither_framework(tmp_path):
    script = (
        "import sys; sys.modules['paddle'] = sys.modules['torch'] = None\n"
        "from ppckpt.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    model = randomized(Net())
    arguments = ["convert", save(model, tmp_path / "run"), tmp_path / "w.pth", "--to", "torch"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert_same(ppckpt.open_checkpoint(tmp_path / "w.pth").weights(), torch_state(model))


LAYERS_SCRIPT = """
import sys, numpy, torch
from torch import nn
model = nn.ModuleDict(dict(
    conv=nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1)),
    batch=nn.BatchNorm1d(4),
    norm=nn.InstanceNorm1d(4, affine=True),
    act=nn.PReLU(4),
    fc=nn.utils.weight_norm(nn.Linear(4, 4)),
    rnn=nn.LSTM(4, 4, batch_first=True, bidirectional=True),
)).eval()
model.load_state_dict(torch.load(sys.argv[1] + "/w.pth", weights_only=True, mmap=True))
x = torch.from_numpy(numpy.load(sys.argv[1] + "/x.npy"))
for layer in model.values():
    x = layer(x)
numpy.save(sys.argv[1] + "/y.npy", x[0].detach().numpy())
for name in ("bfloat16", "float8_e4m3fn"):
    state = torch.load(f"{sys.argv[1]}/{name}.pth", weights_only=True)
    assert state["weight"].dtype == getattr(torch, name)
    assert state["weight"].float().tolist() == [[0, 2], [1, 3]], state
    assert state["count"].shape == () and state["count"] == 7 and state["empty"].shape == (0,)
"""


@pytest.mark.slow
def test_pytorch_loads_a_pth_strictly_and_computes_the_same(tmp_path):
    model = holding(
        conv=nn.utils.weight_norm(nn.Conv1D(4, 4, 1)),
        batch=nn.BatchNorm1D(4),
        norm=nn.InstanceNorm1D(4),
        act=nn.PReLU(4),
        fc=nn.utils.weight_norm(nn.Linear(4, 4), dim=1),
        rnn=nn.LSTM(4, 4, direction="bidirect"),
    )
    randomized(model).eval()
    assert not to_torch(save(model, tmp_path / "run"), target=tmp_path / "w.pth")[1]
    state = {"weight": np.float32([[0, 2], [1, 3]]), "count": np.array(7), "empty": np.zeros(0)}
    safetensors.numpy.save_file(state, tmp_path / "odd", {"format": "pt"})
    for name in ("bfloat16", "float8_e4m3fn"):
        to_torch(tmp_path / "odd", "--dtype", name, target=tmp_path / f"{name}.pth")
    np.save(tmp_path / "x.npy", x := random_array(2, 4, 4))
    run_torch(LAYERS_SCRIPT, tmp_path)
    expected = model(paddle.to_tensor(x))[0]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-4)


def fine_tune(model, optimizer):
    sum(weight.sum() for weight in model.parameters() if not weight.stop_gradient).backward()
    optimizer.step()


def test_weights_go_out_under_the_names_by_which_they_came_in(tmp_path):
    original = {f"module.{k.replace('square', 'dense')}": v for k, v in torch_state(Net()).items()}
    backbone = Net(5)
    load_pretrained(backbone, write_torch(tmp_path / "w", original), rename={"dense": "square"})
    model = holding(backbone=backbone, extra=nn.Linear(2, 2, bias_attr=False))
    save(model, tmp_path / "first")

    # They outlast a resume, a pretrained load, and a conversion in Paddle's layout.
    def build():
        return holding(backbone=Net(5), extra=nn.Linear(2, 2, bias_attr=False))

    resumed, last = build(), build()
    ppckpt.init_model({"checkpoints": tmp_path / "first"}, resumed)
    load_pretrained(last, save(resumed, tmp_path / "second"))
    fine_tune(last, paddle.optimizer.SGD(0.1, last.parameters()))
    convert(save(last, tmp_path / "third"), target=tmp_path / "kept.pdparams")
    written, messages = to_torch(tmp_path / "kept.pdparams")
    expected = {
        f"module.{key.replace('square', 'dense')}": value
        for key, value in torch_state(last.backbone).items()
    }
    assert_same(written, expected | {"extra.weight": last.extra.weight.numpy().T})
    assert "keep their names: extra.weight." in messages


def test_a_load_between_two_saves_is_recorded(tmp_path):
    model = nn.Linear(2, 2, bias_attr=False)
    with ppckpt.Checkpointer(tmp_path / "run", model) as checkpointer:
        checkpointer.save("latest", step=1)
        load_pretrained(model, write_torch(tmp_path / "w", {"fc.weight": random_array(2, 2)}))
        checkpointer.save("latest", step=1)
    assert_same(to_torch(tmp_path / "run")[0], {"fc.weight": random_array(2, 2)})


def test_an_origin_lasts_as_long_as_its_tensor_and_does_not_keep_it(tmp_path):
    def build():
        model = nn.Layer()
        model.register_buffer("table", paddle.zeros([2]))
        return model

    model = build()
    load_pretrained(model, write_torch(tmp_path / "w", {"net.table": random_array(2)}))
    assert list(to_torch(save(model, tmp_path / "first"))[0]) == ["net.table"]
    table, identity = weakref.ref(model.table), id(model.table)
    del model
    gc.collect()
    assert table() is None and identity not in recording._origins
    assert list(to_torch(save(build(), tmp_path / "second"))[0]) == ["table"]


@pytest.mark.parametrize("is_fusing", [True, False])
@pytest.mark.parametrize("is_recorded", [True, False])
def test_split_and_fused_projections_go_back_as_they_were(tmp_path, is_fusing, is_recorded):
    source, model = Attention(), Attention("qkv_proj", 2)
    if not is_fusing:
        source, model = model, source
    original = {key: value.T.copy() for key, value in values(source).items()}
    load_pretrained(model, write_torch(tmp_path / "w", original), qkv_groups=2, strict=True)
    if is_recorded:
        assert_same(to_torch(save(model, tmp_path / "run"))[0], original)
        return
    plain, like = saved(model, tmp_path / "plain.pdparams"), ["--like", tmp_path / "w"]
    assert "--qkv-groups" in to_torch(plain, *like, status=1)[1]
    assert_same(to_torch(plain, *like, "--qkv-groups", 2)[0], original)


def test_a_part_of_a_fused_tensor_is_not_written_alone(tmp_path):
    model = Attention()
    load_pretrained(model, {k: v.T for k, v in values(Attention("qkv")).items()}, framework="torch")
    _, messages = to_torch(save(model, tmp_path / "run"), "--exclude", "k_proj", status=1)
    assert "Keep all three" in messages


def test_two_models_from_one_file_do_not_overwrite_each_other(tmp_path):
    model, path = holding(Teacher=Net(), Student=Net()), tmp_path / "w"
    write_torch(path, as_pytorch(Net()))
    load_pretrained(model, [path, path], into=["Teacher", "Student"])
    randomized(model.Student)
    assert "--select" in to_torch(save(model, tmp_path / "run"), status=1)[1]
    assert_same(to_torch(tmp_path / "run", "--select", "^Student")[0], torch_state(model.Student))


@pytest.mark.parametrize("names", [["a.weight"], ["a.weight", "b.weight"]])
def test_a_tied_weight_goes_out_under_the_names_that_it_had(tmp_path, names):
    model = holding(a=nn.Embedding(2, 3), b=Matmul(2, 3))
    model.b.weight = model.a.weight
    original = dict.fromkeys(names, random_array(2, 3))
    load_pretrained(model, write_torch(tmp_path / "w", original), strict=True)
    assert_same(to_torch(save(model, tmp_path / "run"))[0], original)


def test_an_ema_goes_out_as_the_model_does(tmp_path):
    model, ema = Net(), randomized(Net())
    with ppckpt.Checkpointer(tmp_path / "run", model, extras={"ema": ema}) as checkpointer:
        checkpointer.save("latest", step=1)
    assert_same(to_torch(tmp_path / "run", "--extra", "ema")[0], torch_state(ema))
    run("average", tmp_path / "run", tmp_path / "run", "-o", tmp_path / "m.pth", "--to", "torch")
    assert_same(ppckpt.open_checkpoint(tmp_path / "m.pth").weights(), torch_state(model))


def test_a_layer_of_an_unknown_kind_is_named(tmp_path):
    model = holding(own=Matmul(2, 3))
    written, messages = to_torch(save(model, tmp_path / "run"))
    assert "own.weight (Matmul)" in messages
    assert_same(written, values(model))
    written, messages = to_torch(tmp_path / "run", "--transpose", "^own")
    assert_same(written, {"own.weight": model.own.weight.numpy().T})
    assert not messages


def test_a_file_with_no_record_says_what_is_unknown(tmp_path):
    model = randomized(Net())
    plain = saved(model, tmp_path / "plain.pdparams")
    _, messages = to_torch(plain, status=1)
    assert "square.weight, head.weight" in messages and "--like" in messages
    assert not (tmp_path / "out.safetensors").exists()
    assert_same(to_torch(plain, "--transpose", "square|head")[0], torch_state(model))


def test_a_pattern_gives_the_names_and_the_layout_even_with_a_new_head(tmp_path):
    model = randomized(Net(7))
    pattern = write_torch(tmp_path / "w", {f"net.{k}": v for k, v in as_pytorch(Net()).items()})
    written, messages = to_torch(saved(model, tmp_path / "plain.pdparams"), "--like", pattern)
    assert_same(written, {f"net.{key}": value for key, value in torch_state(model).items()})
    assert not messages


def test_a_pattern_tells_a_square_linear_from_an_embedding_by_its_values(tmp_path):
    original = {
        "fc.weight": random_array(32, 32),
        "table.weight": random_array(32, 32)[::-1].copy(),
    }
    model = holding(fc=nn.Linear(32, 32, bias_attr=False), table=nn.Embedding(32, 32))
    unrelated = saved(model, tmp_path / "unrelated.pdparams")
    load_pretrained(model, pattern := write_torch(tmp_path / "w", original))
    for weight in model.parameters():
        weight.set_value(weight + paddle.randn([32, 32]) / 2)
    written, _ = to_torch(saved(model, tmp_path / "tuned.pdparams"), "--like", pattern)
    assert_same(written, values(model) | {"fc.weight": model.fc.weight.numpy().T})
    assert "does not settle it" in to_torch(unrelated, "--like", pattern, status=1)[1]


def test_keys_meet_a_pattern_after_their_renames(tmp_path):
    model = holding(fc=nn.Linear(2, 3))
    original = {"out.kernel": random_array(3, 2), "out.b": random_array(3), "x": random_array(1)}
    plain = saved(model, tmp_path / "plain.pdparams")
    like = ["--like", write_torch(tmp_path / "w", original)]
    assert "--rename" in to_torch(plain, *like, status=1)[1]
    renames = ["--rename", "fc.weight=out.kernel", "--rename", "fc.bias=out.b"]
    written, messages = to_torch(plain, *like, *renames)
    assert_same(written, {"out.kernel": model.fc.weight.numpy().T, "out.b": model.fc.bias.numpy()})
    assert "not written: x." in messages


@pytest.fixture
def from_hub(tmp_path):
    """A model whose weights came from a hub's folder, and its run."""
    model, hub = Net(), tmp_path / "hub"
    hub.mkdir()
    safetensors.numpy.save_file(as_pytorch(randomized(Net())), hub / "model.safetensors")
    (hub / "config.json").write_text('{"model_type": "net"}')
    load_pretrained(model, hub)
    return model, save(model, tmp_path / "run")


def test_a_folder_has_shards_an_index_and_the_original_config(tmp_path, from_hub):
    (model, source), out = from_hub, tmp_path / "out"
    written, messages = to_torch(source, "--shard-size", 100, target=out)
    assert_same(written, torch_state(model))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in written.values())
    for key, name in index["weight_map"].items():
        assert key in safetensors.numpy.load_file(out / name) and name.endswith("00003.safetensors")
    assert (out / "config.json").read_text() == '{"model_type": "net"}' and not messages

    assert "--force" in run("convert", source, out, "--to", "torch", status=2).err
    (out / "tokenizer.json").write_text("{}")
    to_torch(source, target=out)
    assert sorted(files_in(out)) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_a_config_that_no_longer_fits_or_is_missing_draws_a_warning(tmp_path, from_hub):
    model, out = Net(7), tmp_path / "out"
    assert "No config.json" in to_torch(save(model, tmp_path / "new"), target=out)[1]
    load_pretrained(model, tmp_path / "hub")
    assert "head.weight, head.bias had" in to_torch(save(model, tmp_path / "tuned"), target=out)[1]
    (tmp_path / "mine.json").write_text('{"num_labels": 7}')
    assert not to_torch(tmp_path / "tuned", "--config", tmp_path / "mine.json", target=out)[1]
    assert (out / "config.json").read_text() == '{"num_labels": 7}'


def test_a_folder_that_fails_has_no_index(tmp_path, from_hub, monkeypatch):
    fail_to_move(monkeypatch, "00002-of-00003.safetensors")
    to_torch(from_hub[1], "--shard-size", 100, target=tmp_path / "out", status=1)
    assert sorted(files_in(tmp_path / "out")) == ["config.json", "model-00001-of-00003.safetensors"]


@pytest.mark.parametrize(
    ("target", "options", "advice"),
    [
        ("w.pth", "", "--to torch"),
        ("w.pdparams", "--to torch", "PyTorch cannot read"),
        ("w.onnx", "--to torch", "does not write"),
        ("w.PTH", "--to torch", "does not write"),
        ("w.pth", "--to torch --shard-size 1GB", "for a folder"),
        ("w.pth", "--to torch --qkv-groups 2", "without --like"),
        ("w.pdparams", "--lora-scale 0", "without --merge-lora"),
        ("w.pdparams", "--merge-lora", "nothing to merge"),
        ("w.pth", "--to torch --like run", "has Paddle's"),
        ("hub", "--to torch --like hub --force", "holds an input"),
        ("out", "--to torch --config absent.json", "absent.json"),
        ("out", "--to torch --shard-size big", "not a size"),
    ],
)
def test_a_wrong_call_writes_nothing(tmp_path, from_hub, monkeypatch, target, options, advice):
    monkeypatch.chdir(tmp_path)
    before = files_in(tmp_path)
    assert advice in run("convert", "run", target, *options.split(), status=2).err
    assert files_in(tmp_path) == before


class LoraWrapper(nn.Layer):
    """LoRA as people write it for themselves, of three Linear layers."""

    def __init__(self, linear):
        super().__init__()
        self.base, self.scale = linear, 0.7
        self.lora_A = nn.Linear(linear.weight.shape[0], 2, bias_attr=False)
        self.lora_B = nn.Linear(2, linear.weight.shape[1], bias_attr=False)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x)) * self.scale


def adapted(kind=LoraLinear):
    model = randomized(Net())
    model.square, model.head = kind(model.square), kind(model.head)
    return model


def check_computes_as(path, model):
    merged, x = Net(), paddle.rand([2, 1, 2, 2])
    load_pretrained(merged, path, strict=True)
    merged.eval(), model.eval()
    np.testing.assert_allclose(merged(x), model(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", [LoraLinear, LoraWrapper, lambda layer: LoraLinear(layer, 4)])
@pytest.mark.parametrize("options", [[], ["--to", "torch"]])
def test_merged_lora_computes_as_the_adapted_model(tmp_path, kind, options):
    model = adapted(kind)
    assert not convert(save(model, tmp_path / "run"), "--merge-lora", *options)[1]
    check_computes_as(tmp_path / "out.safetensors", model)
    assert "--merge-lora" in to_torch(tmp_path / "run")[1]


def test_a_layer_that_has_merged_itself_is_not_merged_twice(tmp_path):
    model = adapted()
    with ppckpt.Checkpointer(tmp_path / "run", model) as checkpointer:
        checkpointer.save("latest", step=1)
        model.head.merged = True
        checkpointer.save("latest", step=1)
    convert(tmp_path / "run", "--merge-lora")
    check_computes_as(tmp_path / "out.safetensors", model)


@pytest.mark.parametrize("adapters", ["paddlenlp", "peft"])
@pytest.mark.parametrize("base", ["paddle", "torch"])
def test_a_lone_adapter_merges_into_a_base_with_the_scale_of_its_config(tmp_path, adapters, base):
    model, folder = adapted(), tmp_path / "adapter"
    folder.mkdir()
    factors = {key: value for key, value in values(model).items() if "lora" in key}
    if adapters == "paddlenlp":
        saved(factors, folder / "lora_model_state.pdparams")
        config = folder / "lora_config.json"
    else:
        factors = {f"base_model.model.{key}.weight": v.T.copy() for key, v in factors.items()}
        safetensors.numpy.save_file(factors, folder / "adapter_model.safetensors", {"format": "pt"})
        config = folder / "adapter_config.json"
    state = values(model) if base == "paddle" else as_pytorch(model)
    state = {key: value for key, value in state.items() if "lora" not in key}
    path = saved(state, tmp_path / "b") if base == "paddle" else write_torch(tmp_path / "b", state)
    assert "--base" in convert(folder, "--merge-lora", status=1)[1]
    options = ["--merge-lora", "--base", path]
    assert "--lora-scale" in convert(folder, *options, status=2)[1]
    convert(folder, *options, "--lora-scale", 1.5)
    check_computes_as(tmp_path / "out.safetensors", model)
    for settings in ({"lora_alpha": 3}, {"lora_alpha": 1.5 * 2**0.5, "use_rslora": True}):
        config.write_text(json.dumps(settings))
        convert(folder, *options)
        check_computes_as(tmp_path / "out.safetensors", model)
    config.write_text(json.dumps({"lora_alpha": 3, "pissa": True}))
    assert "more than plain LoRA" in convert(folder, *options, status=1)[1]


def test_dora_is_refused(tmp_path):
    state = values(adapted()) | {"head.lora_magnitude_vector": random_array(3)}
    _, messages = convert(saved(state, tmp_path / "w.pdparams"), "--merge-lora", status=1)
    assert "head.lora_magnitude_vector" in messages


def test_frozen_weights_that_are_saved_once_have_their_kinds(tmp_path):
    model = adapted()
    model.square.weight.stop_gradient = model.head.weight.stop_gradient = True
    with ppckpt.Checkpointer(tmp_path / "run", model, save_frozen="once") as checkpointer:
        checkpointer.save(step=1)
        checkpointer.save(step=2)
    to_torch(tmp_path / "run", "--merge-lora")
    check_computes_as(tmp_path / "out.safetensors", model)


def test_a_file_with_no_record_gets_the_keys_that_a_recorded_one_gets(tmp_path):
    layers = {"rnn": nn.LSTM(3, 4), "act": nn.PReLU(4), "head": nn.Linear(4, 2)}
    model = nn.Sequential(*layers.items())
    paddle.save(model.state_dict(), str(tmp_path / "plain.pdparams"))
    recorded = to_torch(save(model, tmp_path / "run"))[0]
    assert {"act.weight", "rnn.weight_ih_l0"} < recorded.keys() and len(recorded) == 7
    assert_same(to_torch(tmp_path / "plain.pdparams", "--transpose", "head")[0], recorded)
