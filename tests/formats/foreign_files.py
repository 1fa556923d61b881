"""Writes small files in other programs' formats, without those programs."""

import json
import os
import pickle
import subprocess
import zipfile

import numpy as np
import pytest

_TORCH_STORAGES = {"float32": "Float", "float16": "Half", "int64": "Long"}


def dump(path, value, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def _opcodes(value):
    return pickle.dumps(value, 2)[2:-1]


def torch_view(key, dtype, offset, shape, strides):
    """The opcodes of a tensor over the storage `key`."""
    kind = f"ctorch\n{_TORCH_STORAGES[dtype]}Storage\n".encode()
    storage = b"(" + _opcodes("storage") + kind + _opcodes(key) + _opcodes("cpu") + b"K\x00tQ"
    layout = _opcodes(offset) + _opcodes(shape) + _opcodes(strides)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"\x89}tR"


def write_torch(path, value, storages=(), compression=zipfile.ZIP_STORED):
    """As `torch.save` would. Arrays become tensors, and bytes are taken as opcodes."""
    storages = dict(storages)

    def encode(item):
        if isinstance(item, dict):
            return b"}(" + b"".join(_opcodes(k) + encode(v) for k, v in item.items()) + b"u"
        if isinstance(item, np.ndarray):
            key = str(len(storages))
            storages[key] = item.tobytes()
            strides = tuple(step // item.itemsize for step in item.copy().strides)
            return torch_view(key, item.dtype.name, 0, item.shape, strides)
        return item if isinstance(item, bytes) else _opcodes(item)

    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + encode(value) + b".")
        for key, data in storages.items():
            archive.writestr(f"archive/data/{key}", data)
    return path


def raw_tensor(array):
    """A float32 tensor in Paddle's binary form. Its lengths must be below 128."""
    description = b"\x08\x05" + b"".join(b"\x10" + bytes([length]) for length in array.shape)
    return bytes(16) + len(description).to_bytes(4, "little") + description + array.tobytes()


def write_insightface(folder, weight, counts, meta=True):
    dump(folder / "linear_0.w_0.pdparam", ("linear_0.w_0", np.ones((2, 4), "float32")))
    for rank, part in enumerate(np.split(weight, np.cumsum(counts)[:-1], axis=1)):
        name = f"dist@fc@rank@{rank:05d}.w"
        dump(folder / f"{name}.pdparam", (name, part.copy()))
        dump(folder / f"{name}_velocity_0.pdopt", (f"{name}_velocity_0", -part))
    if meta:
        values = {"pretrain_world_size": len(counts), "num_classes": weight.shape[1], "epoch": 3}
        (folder / "meta.json").write_text(json.dumps({**values, "lr_state": {"last_epoch": 7}}))
    return folder


def write_fastreid(folder, weight, counts, epoch, ranks=None):
    for rank, part in enumerate(np.split(weight, np.cumsum(counts)[:-1])):
        if ranks is None or rank in ranks:
            name = f"softmax_weight_{epoch:04d}_rank_{rank:02d}.pth"
            value = {"model": {"weight": part, "momentum": -part}, "lr_sched": {"epoch": epoch}}
            write_torch(folder / name, value)
            (folder / f"last_weight_{rank:02d}").write_text(name)
    return folder


def write_distcp(folder, pieces, home=None):
    """One tensor `w` from `(offset, array)` pairs, one for each rank."""

    def record(name, **fields):
        kind = f"cpaddle.distributed.checkpoint.metadata\n{name}\n".encode()
        items = (
            _opcodes(k) + (v if isinstance(v, bytes) else _opcodes(v)) for k, v in fields.items()
        )
        return kind + b")\x81}(" + b"".join(items) + b"ub"

    entries, homes = b"", b""
    for rank, (offset, array) in enumerate(pieces):
        dump(folder / f"{rank}_0.distcp", {"w": array.copy()})
        entries += record("LocalTensorMetadata", global_offset=offset, local_shape=array.shape)
        homes += record("LocalTensorIndex", tensor_key="w", global_offset=offset)
        homes += _opcodes(home or f"{rank}_0.distcp")
    metadata = record(
        "Metadata",
        state_dict_metadata=b"}" + _opcodes("w") + b"](" + entries + b"es",
        storage_metadata=b"}(" + homes + b"u",
    )
    (folder / "0.metadata").write_bytes(b"\x80\x02" + metadata + b".")
    return folder


def run_torch(script, *arguments):
    """Run a script where PyTorch is installed, and return what it prints."""
    python = os.environ.get("PPCKPT_TORCH_PYTHON")
    if not python:
        pytest.skip("PPCKPT_TORCH_PYTHON does not name a Python that has PyTorch")
    command = [python, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(found[key], array, err_msg=key, strict=True)
