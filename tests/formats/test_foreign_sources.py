"""Single-file formats and folders of raw tensors, read through `open_checkpoint`."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from formats.foreign_files import assert_same, dump, raw_tensor, run_torch, torch_view, write_torch

from ppckpt import CheckpointError, CorruptCheckpointError, SaveError, open_checkpoint
from ppckpt.formats.foreign.safetensors import write_safetensors
from ppckpt.tensors import ArrayTensor

WEIGHTS = {
    "fc.weight": np.arange(600, dtype="float32").reshape(20, 30),
    "half": np.arange(3, dtype="float16"),
    "count": np.array(7, "int64"),
    "empty": np.zeros((0, 3), "float32"),
}
WRITERS = {
    "pickle": lambda path: dump(path, WEIGHTS),
    "safetensors": lambda path: safetensors.numpy.save_file(WEIGHTS, path),
    "torch": lambda path: write_torch(path, WEIGHTS),
}


@pytest.mark.parametrize("name", ["weights", "weights.bin", "weights.pdparams"])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_format_is_recognised_by_its_content(tmp_path, kind, name):
    WRITERS[kind](tmp_path / name)
    assert_same(open_checkpoint(tmp_path / name).weights(), WEIGHTS)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_cut_in_half_is_named_as_damaged(tmp_path, kind):
    path = tmp_path / "weights.bin"
    WRITERS[kind](path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(CorruptCheckpointError, match="weights.bin is damaged.*cut short"):
        open_checkpoint(path).weights()


@pytest.mark.slow
def test_reading_needs_neither_paddle_nor_the_formats_own_library(tmp_path):
    for kind, write in WRITERS.items():
        write(tmp_path / kind)
    script = (
        "import sys, ppckpt\n"
        "for path in sys.argv[1:]: ppckpt.open_checkpoint(path).verify()\n"
        "assert not {'paddle', 'torch', 'safetensors'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


def test_a_safetensors_header_whose_length_spells_a_pickle_is_still_safetensors(tmp_path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).ljust(0x280)
    (tmp_path / "w.pdparams").write_bytes(b"\x80\x02" + bytes(6) + header.encode() + b"\x05")
    assert open_checkpoint(tmp_path / "w.pdparams").weights()["w"].tolist() == [5]


def test_safetensors_reads_what_we_write(tmp_path):
    with open(tmp_path / "w", "wb") as output:
        write_safetensors(output, {k: ArrayTensor(v) for k, v in WEIGHTS.items()})
    assert_same(safetensors.numpy.load_file(tmp_path / "w"), WEIGHTS)
    assert_same(open_checkpoint(tmp_path / "w").weights(), WEIGHTS)
    with safetensors.safe_open(tmp_path / "w", "np") as file:
        assert file.metadata()["format"] == "np"  # PaddleNLP refuses any other.


def test_a_type_that_safetensors_lacks_is_refused_before_any_byte_is_written():
    output = io.BytesIO()
    with pytest.raises(SaveError, match="'z'.*complex128"):
        write_safetensors(output, {"z": ArrayTensor(np.zeros(1, "complex128"))})
    assert not output.getvalue()


def write_hub_folder(folder, shards):
    for index, keys in enumerate(shards):
        safetensors.numpy.save_file(
            {k: WEIGHTS[k] for k in keys}, folder / f"m-{index}.safetensors"
        )
    homes = {key: f"m-{index}.safetensors" for index, keys in enumerate(shards) for key in keys}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def test_a_model_hub_folder_opens_whole(tmp_path):
    write_hub_folder(tmp_path, [["fc.weight"], ["half", "count", "empty"]])
    for path in (tmp_path, tmp_path / "model.safetensors.index.json"):
        assert_same(open_checkpoint(path).weights(), WEIGHTS)
    (tmp_path / "m-1.safetensors").unlink()
    with pytest.raises(CorruptCheckpointError, match="m-1.safetensors"):
        open_checkpoint(tmp_path)


def test_an_indexed_folder_of_pdparams_is_one_model(tmp_path):
    homes = {k: f"model_state-0000{n % 2 + 1}-of-00002.pdparams" for n, k in enumerate(WEIGHTS)}
    for name in set(homes.values()):
        dump(tmp_path / name, {key: WEIGHTS[key] for key in homes if homes[key] == name})
    index = tmp_path / "model_state.pdparams.index.json"
    index.write_text(json.dumps({"weight_map": homes}), encoding="utf-16")
    for path in (tmp_path, index):
        assert_same(open_checkpoint(path).weights(), WEIGHTS)
    index.write_text('{\n"weight_map": {},\n}')
    with pytest.raises(CorruptCheckpointError, match="index.json.*JSON.*line [23]"):
        open_checkpoint(tmp_path)


def test_a_folder_with_one_file_of_weights_means_that_file(tmp_path):
    WRITERS["safetensors"](tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert_same(open_checkpoint(tmp_path).weights(), WEIGHTS)


def test_a_flipped_bit_in_a_pytorch_tensor_is_caught(tmp_path):
    data = bytearray(write_torch(tmp_path / "w.pth", WEIGHTS).read_bytes())
    data[data.index(WEIGHTS["fc.weight"].tobytes()) + 99] ^= 1
    (tmp_path / "w.pth").write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        open_checkpoint(tmp_path / "w.pth").weights()


def test_a_pytorch_view_cannot_leave_its_storage(tmp_path):
    view = torch_view("0", "float32", 1, (2, 2), (2, 1))
    with pytest.raises(CorruptCheckpointError, match="beyond its storage"):
        open_checkpoint(write_torch(tmp_path / "w.pth", {"w": view}, {"0": bytes(16)}))


TORCH_SCRIPT = """
import argparse, sys, numpy, torch
base = torch.arange(120.).reshape(2, 3, 4, 5)
state = {
    "plain": base, "transposed": base[0, 0].T, "offset": base[1], "stepped": base[:, ::2, 1],
    "expanded": base[0, 0, 0].expand(3, 5), "scalar": base[1, 1, 1, 1], "empty": base[:0],
    "channels_last": base.contiguous(memory_format=torch.channels_last),
    "parameter": torch.nn.Parameter(base[0].clone()),
}
for name in "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 \
        float8_e4m3fn float8_e5m2".split():
    state[name] = base[0, 0].to(getattr(torch, name))
bits = {torch.float8_e4m3fn: torch.int8, torch.float8_e5m2: torch.int8}
bits[torch.bfloat16] = torch.uint16
arrays = {k: v.detach().view(bits.get(v.dtype, v.dtype)).numpy() for k, v in state.items()}
numpy.savez(sys.argv[1] + "/expected.npz", **arrays)
rest = {"epoch": 3, "size": base.shape, "device": base.device, "dtype": base.dtype}
torch.save({"state_dict": state, **rest}, sys.argv[1] + "/nested.pth")
torch.save(torch.nn.BatchNorm1d(2).state_dict(), sys.argv[1] + "/flat.pth")
torch.save({"model": state, "args": argparse.Namespace(lr=0.5)}, sys.argv[1] + "/args.pth")
torch.save(state["plain"], sys.argv[1] + "/legacy.pth", _use_new_zipfile_serialization=False)
torch.save(torch.nn.Linear(2, 2), sys.argv[1] + "/module.pth")
"""


@pytest.mark.slow
def test_what_pytorch_itself_writes_is_read_or_explained(tmp_path):
    run_torch(TORCH_SCRIPT, tmp_path)
    nested = open_checkpoint(tmp_path / "nested.pth")
    assert_same(nested.weights(), dict(np.load(tmp_path / "expected.npz")))
    assert nested.states() == {
        "epoch": 3,
        "size": (2, 3, 4, 5),
        "device": "cpu",
        "dtype": "float32",
    }
    assert open_checkpoint(tmp_path / "flat.pth").weights()["running_var"].tolist() == [1, 1]
    trusted = open_checkpoint(tmp_path / "args.pth", allow=["argparse.Namespace"])
    assert trusted.states()["args"].lr == 0.5
    for name, cause in [("args", "argparse.Namespace"), ("legacy", "legacy"), ("module", "Linear")]:
        with pytest.raises(CheckpointError, match=cause):
            open_checkpoint(tmp_path / f"{name}.pth")


@pytest.mark.slow
def test_a_folder_of_raw_tensors_may_have_more_files_than_a_process_may_open(tmp_path):
    arrays = {f"fc_{n}.w_0": np.full((50, 50), n, "float32") for n in range(500)}
    for name, array in arrays.items():
        (tmp_path / name).write_bytes(raw_tensor(array))
    (tmp_path / "README").write_text("Trained in 2019.")
    script = (
        "import resource, sys, ppckpt; resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))\n"
        "weights = ppckpt.open_checkpoint(sys.argv[1]).weights()\n"
        "assert [weights[f'fc_{n}.w_0'].mean() for n in range(500)] == list(range(500))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("keep", [0, 10, 30])
def test_a_damaged_variable_in_a_folder_is_never_skipped(tmp_path, keep):
    data = raw_tensor(np.ones((3, 3), "float32"))
    (tmp_path / "fc_0.w_0").write_bytes(data)
    (tmp_path / "fc_1.w_0").write_bytes(data[:keep])
    with pytest.raises(CorruptCheckpointError, match="fc_1.w_0"):
        open_checkpoint(tmp_path)


def archive(kind, member="model.pdparams"):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr(member, b"")
    else:
        with tarfile.open(fileobj=buffer, mode="w", format=kind) as file:
            file.addfile(tarfile.TarInfo(member))
    return buffer.getvalue()


def typed_safetensors(code):
    header = json.dumps({"w": {"dtype": code, "shape": [1], "data_offsets": [0, 1]}}).encode()
    return len(header).to_bytes(8, "little") + header + b"\0"


@pytest.mark.parametrize("name", ["model.pdparams", "model.tar", "model.pdiparams"])
@pytest.mark.parametrize(
    ("said", "content"),
    [
        ("zip archive", archive("zip")),
        (".npz", archive("zip", "w.npy")),
        ("tar archive", archive(tarfile.PAX_FORMAT)),
        ("tar archive", archive(tarfile.GNU_FORMAT, "a" * 200)),
        ("tar archive", archive(tarfile.USTAR_FORMAT).replace(b"ustar", bytes(5))),
        ("gzip archive", gzip.compress(b"weights")),
        ("legacy format of PyTorch", pickle.dumps(0x1950A86A20F9469CFC6C, 2)),
        ("GGUF", b"GGUF\3\0\0\0"),
        ("ONNX", b"\x08\x08\x12\x07pytorch"),
        ("F6_E2M3", typed_safetensors("F6_E2M3")),
        ("array of objects", pickle.dumps({"w": np.array([None])})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_that_we_do_not_read_is_never_called_damaged(tmp_path, name, said, content):
    if name == "model.pdiparams" and said in ("F6_E2M3", "array of objects"):
        name = "model.bin"
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CorruptCheckpointError, match=f"{name} is unsupported: .*{said}") as caught:
        open_checkpoint(tmp_path / name).weights()
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["model.pdparams", "model.pth", "model.pdiparams"])
@pytest.mark.parametrize(
    ("said", "content"),
    {
        "HTML page": b"\n<!DOCTYPE html><html><body>404</body></html>",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        "XML page": b'<?xml version="1.0"?><Error/>',
        "empty": b"",
        "not a checkpoint": b"hello",
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_weights_is_named_for_what_it_is(tmp_path, name, said, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CorruptCheckpointError, match=f"{name} is .*{said}"):
        open_checkpoint(tmp_path / name).weights()
