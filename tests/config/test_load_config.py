import os
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ppckpt import CheckpointError, ConfigError
from ppckpt.config import Settings, load_config

CONFIG = """\
# 训练配置
Global:
  epochs: 10
  checkpoints:
  save_model_dir: ./output/run
  use_visualdl: True
  eval_batch_step: [0, 2000]
  shape: &shape [3, 32, 32]
Optimizer:
  epsilon: 1e-8
  lr: &lr {name: Cosine, learning_rate: 0.1}
Second:
  lr: {<<: *lr, name: Step}
  transforms:
    - Resize: {size: *shape}
    - Flip:
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=CONFIG):
        path = tmp_path / "config.yml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, overrides)

    return load


def test_anchors_merges_and_exponents_are_read(load):
    config = load()
    assert config["Optimizer"]["epsilon"] == 1e-8
    assert config["Second"]["lr"] == {"name": "Step", "learning_rate": 0.1}
    assert config["Second"]["transforms"][0]["Resize"]["size"] == [3, 32, 32]


@pytest.mark.parametrize("overrides", [("a=1", "b=2"), (["a=1"], ["b=2"]), (["a=1", "b=2"],)])
def test_both_projects_override_forms_apply(load, overrides):
    config = load(*overrides)
    assert (config["a"], config["b"]) == (1, 2)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("x?y=1", "x?y=1"),
        ("1e-8", 1e-8),
        ("-3", -3),
        ("False", False),
        ("None", None),
        ("null", None),
        ("", None),
        ("[1, 2e-3, a]", [1, 0.002, "a"]),
        ("(3, 224)", [3, 224]),
        ("{a: 1}", {"a": 1}),
        ("'12'", "12"),
        ("run #2: b", "run #2: b"),
        ("12:30", "12:30"),
        ("*.png", "*.png"),
        ("__import__('os').getpid()", "__import__('os').getpid()"),
    ],
)
def test_override_values_are_read_and_never_evaluated(load, text, value):
    assert load(f"url={text}")["url"] == value


def test_an_override_through_a_list_index_changes_only_that_place(load):
    config = load("Second.transforms.0.Resize.size.1=64", "Second.transforms.-1.Flip.p=0.5")
    assert config["Second"]["transforms"] == [
        {"Resize": {"size": [3, 64, 32]}},
        {"Flip": {"p": 0.5}},
    ]
    assert config["Global"]["shape"] == [3, 32, 32]


def test_an_override_wins_over_the_files_other_spelling(load):
    config = load("Global.epoch_num=3", "Global.output_dir=elsewhere")
    assert config["Global"]["epochs"] == 3
    assert config["Global"]["save_model_dir"] == "elsewhere"


def test_a_config_without_global_takes_overrides_with_or_without_it(load):
    config = load("checkpoints=a", "Global.epoch_num=2", text="epochs: 5\nseed: 1\n")
    assert Settings.from_config(config) == Settings(checkpoints="a", epoch_num=2, seed=1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("checkpoints=x", "Global.checkpoints"),
        ("checkpoint=x", "Global.checkpoints"),
        ("eval_batch_step=5", "Global.eval_batch_step"),
        ("Global.pretrained_modle=x", "Global.pretrained_model"),
        ("Global.sede=1", "Global.seed"),
        ("global.seed=1", "Global.seed"),
        ("Global.seed", "Section.key=value"),
        ("Global..seed=1", "Section.key=value"),
        ("Second.transforms.2.Flip=1", "indices are: 0, 1"),
        ("Optimizer.epsilon.x=1", "single value"),
        ("Global.epoch_num=three", "epoch.* is 'three'.*whole number"),
        ("Global=3", "Global must hold keys"),
        ("a=[1, 2", "a=\\[1, 2"),
    ],
)
def test_a_wrong_override_is_an_error_with_the_way_out(load, override, message):
    with pytest.raises(ConfigError, match=message):
        load(override)


def test_a_near_miss_in_another_section_is_a_warning(load, caplog):
    load("Optimizer.lr.learning_rat=1")
    assert "'learning_rate'" in caplog.text


def test_a_repeated_key_is_a_warning(load, caplog):
    assert load(text="Global:\n  seed: 1\n  seed: 2\n")["Global"]["seed"] == 2
    assert "line 3 repeats 'seed'" in caplog.text


@pytest.mark.parametrize("nothing", ["None", "null", "", "''", "~"])
def test_every_way_to_write_no_path_gives_none(load, nothing):
    assert load(f"Global.save_model_dir={nothing}")["Global"]["save_model_dir"] is None
    assert load(text=f"Global:\n  checkpoints: {nothing}\n")["Global"]["checkpoints"] is None


@pytest.mark.parametrize("no", ["False", "false", '"false"', "'False'", "no", "0"])
def test_every_way_to_write_false_gives_false(load, no):
    assert load(f"Global.use_visualdl={no}")["Global"]["use_visualdl"] is False
    assert load(text=f"Global:\n  auto_resume: {no}\n")["Global"]["auto_resume"] is False


@pytest.mark.parametrize("name", ["1.10", "007", "2024-05-01", "1e5", "训练 输出/模型"])
def test_a_path_stays_as_it_was_typed(load, name):
    assert load(f"Global.checkpoints={name}")["Global"]["checkpoints"] == name
    section = load(text=f"Global:\n  output_dir: {name}\n  pretrained_model: [{name}]\n")["Global"]
    assert section == {"output_dir": name, "pretrained_model": [name]}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gbk"])
def test_encodings_and_line_ends_give_the_same_config(load, encoding, newline):
    assert load(text=CONFIG.replace("\n", newline).encode(encoding)) == load()


def test_a_gbk_value_is_an_error_that_names_the_encoding(load):
    with pytest.raises(ConfigError, match="line 2 is not UTF-8.*GBK"):
        load(text="Global:\n  save_model_dir: 输出\n".encode("gbk"))


def test_utf8_is_read_under_an_ascii_locale(tmp_path):
    (tmp_path / "c.yml").write_bytes("# 配置\nname: 模型\n".encode())
    script = "from ppckpt.config import load_config; print(ascii(load_config('c.yml')['name']))"
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=ascii_only)
    assert printed.decode().strip() == ascii("模型")


def alias_bomb(template):
    lines = [f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


BAD_FILES = {
    "aliases": (alias_bomb("[{}]"), "200,000 values"),
    "merges": (alias_bomb("{{<<: [{}]}}"), "200,000 values"),
    "cycle": ("a: &a [*a]", "alias holds itself"),
    "brackets": ("a: " + "[" * 100_000, "64 levels"),
    "dashes": ("- " * 100_000, "64 levels"),
    "size": ("#" * (2 << 20), "1 MiB"),
    "number": ("a: 1" + ":1" * 1000, "200 characters"),
    "code": ("a: !!python/object/apply:os.getpid []", "not plain YAML"),
    "date": ("a: 2024-13-45", "month"),
    "tabs": ("Global:\n\tseed: 1", "line 2.*not tabs"),
    "no-break": ("Global:\n  seed:\xa01\n  epochs: 2", "no-break space"),
    "full-width": ("Global:\n  epochs: 2\n  seed\uff1a1\n  a: 1", "full-width colon"),
    "users": (r'a: "C:\Users\me"', "forward slashes"),
    "backslash": (r'a: "D:\data"', "forward slashes"),
    "empty": ("", "no sections"),
    "html": ("<html>Not found</html>", "no sections"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_refused_by_name(load, kind):
    text, cause = BAD_FILES[kind]
    with pytest.raises(ConfigError, match=f"config.yml.*{cause}"):
        load(text=text)


def test_a_misspelt_file_name_gets_the_nearest(tmp_path):
    (tmp_path / "resnet_static.yml").write_text("a: 1")
    with pytest.raises(ConfigError, match="Did you mean resnet_static.yml"):
        load_config(tmp_path / "resnet_static.yaml")


def test_other_projects_configs_read_without_complaint(samples, caplog):
    paths = sorted((samples / "configs").glob("*.y*ml"))
    assert paths
    for path in paths:
        plain = yaml.safe_load(path.read_bytes())
        section = plain.get("Global", plain)
        config = load_config(path)
        read = Settings.from_config(config)
        assert config.keys() == plain.keys()
        assert read.epoch_num == section.get("epoch_num", section.get("epochs"))
        assert read.save_model_dir == section.get("save_model_dir", section.get("output_dir"))
        assert read.checkpoints is None
    assert "no effect" not in caplog.text


SYNTAX = (
    b"[ ] { } : , ? - *lr &lr << !!int !!bool !!set !!binary !!timestamp !!omap !!python/tuple "
    b".nan 0x_ 1e999 \" ' \\U99999999 % --- = | Global"
)
LAYOUT = [b"\n", b"\n  ", b": ", b" ", b"\n  rename_params: ", b"\n  fresh_state: "]
PIECES = st.binary(max_size=3) | st.sampled_from(SYNTAX.split() + LAYOUT)
STEPS = st.sampled_from(["Global", "Second", "shape", "seed", "0", "-1", "²", "pretrained_model"])


@settings(max_examples=600)
@given(
    edits=st.lists(st.tuples(st.integers(0, len(CONFIG)), st.integers(0, 6), PIECES), max_size=4),
    overrides=st.lists(st.tuples(st.lists(STEPS, max_size=3), st.lists(PIECES, max_size=4))),
)
def test_a_mutated_config_loads_or_raises_our_error(tmp_path_factory, edits, overrides):
    data = bytearray(CONFIG.encode())
    for start, length, piece in edits:
        data[start : start + length] = piece
    path = tmp_path_factory.getbasetemp() / "mutated.yml"
    path.write_bytes(data)
    texts = [
        ".".join(steps) + "=" + b"".join(value).decode(errors="surrogateescape")
        for steps, value in overrides[:2]
    ]
    try:
        config = load_config(path, texts)
    except CheckpointError:
        return
    assert isinstance(Settings.from_config(config), Settings)


def test_slips_from_a_chinese_keyboard_and_from_the_suites_are_named(tmp_path, caplog):
    file = tmp_path / "config.yml"
    file.write_text("Global: {labels: [a, \uff0c, 'b\uff0cc']}", "utf-8")
    load_config(file)
    assert not caplog.text
    load_config(file, ["Global.labels=[a\uff0cb]"])
    assert "a full-width comma separates nothing" in caplog.text
    with pytest.raises(ConfigError, match="Leave -o out"):
        load_config(file, ["-o", "Global.epoch_num=1"])
