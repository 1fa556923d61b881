"""The paths that people type."""

import paddle
import pytest
from formats.foreign_files import assert_same
from pretrained.pretrained_models import Net, randomized, saved, values

import ppckpt
from ppckpt import CheckpointNotFoundError, CorruptCheckpointError


def by_open(path):
    return ppckpt.open_checkpoint(path).weights()


def by_load(path):
    model = Net()
    ppckpt.load_pretrained(model, path)
    return values(model)


def by_config(key):
    def read(path):
        model = Net()
        ppckpt.init_model({"Global": {key: path}}, model)
        return values(model)

    return read


@pytest.fixture(params=["open_checkpoint", "load_pretrained", "pretrained_model", "checkpoints"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    calls = {"open_checkpoint": by_open, "load_pretrained": by_load}
    return calls.get(request.param) or by_config(request.param)


@pytest.mark.parametrize("writer", ["ppckpt", "paddle"])
@pytest.mark.parametrize(
    ("folder", "name"), [("run", "best_accuracy"), ("x0.5", "net_x0.5"), ("训练 输出", "模型")]
)
def test_every_spelling_of_a_path_resolves(read, tmp_path, writer, folder, name):
    source = randomized(Net())
    optimizer = paddle.optimizer.Momentum(parameters=source.parameters())
    if writer == "ppckpt":
        ppckpt.save_model(source, optimizer, folder, prefix=name)
    else:
        saved(source, tmp_path / folder / f"{name}.pdparams")
        saved(optimizer.state_dict(), tmp_path / folder / f"{name}.pdopt")
    prefix = f"{folder}/{name}"
    spellings = [prefix, f"{prefix}.pdparams", f"{prefix}.pdopt", f"{folder}/", f"~/{folder}"]
    for path in (*spellings, f"  {prefix} ", tmp_path / prefix):
        assert_same(read(path), values(source))


def test_a_misspelt_name_lists_what_is_there(read):
    saved(Net(), "run/best_accuracy.pdparams")
    with pytest.raises(CheckpointNotFoundError, match="best_acuracy.*best_accuracy"):
        read("run/best_acuracy")


def test_several_sets_with_no_order_are_listed(read):
    for name in ("cats", "dogs"):
        saved(Net(), f"run/{name}.pdparams")
    with pytest.raises(CheckpointNotFoundError, match="(?s)cats.*dogs"):
        read("run")


@pytest.mark.parametrize(
    ("content", "said"),
    [("<html>403</html>", "HTML page"), ("version https://git-lfs.github.com/spec/v1", "Git LFS")],
)
def test_a_failed_download_is_named_for_what_it_is(read, tmp_path, content, said):
    (tmp_path / "model.pdparams").write_text(content)
    for path in ("model", "model.pdparams"):
        with pytest.raises(CorruptCheckpointError, match=said):
            read(path)
