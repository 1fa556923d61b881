import dataclasses
from pathlib import Path

import pytest

from ppckpt import ConfigError
from ppckpt.config import Settings, keys


def test_a_whole_config_and_its_global_section_read_alike():
    section = {"checkpoints": Path("run/latest"), "auto_resume": "true", "seed": "7"}
    expected = Settings(checkpoints=str(Path("run/latest")), auto_resume=True, seed=7)
    assert Settings.from_config(section) == Settings.from_config({"Global": section}) == expected


def test_other_projects_spellings_are_accepted():
    read = Settings.from_config(
        {
            "pretrain_weights": " w ",
            "finetune_exclude_pretrained_params": "fc",
            "output_dir": "out",
            "save_interval": 2,
            "epochs": 3,
        }
    )
    assert (read.pretrained_model, read.ignore_params) == (("w",), ("fc",))
    assert (read.save_model_dir, read.save_epoch_step, read.epoch_num) == ("out", 2, 3)


def test_two_spellings_that_disagree_are_an_error():
    with pytest.raises(ConfigError, match="epochs is 3 and Global.epoch_num is 4"):
        Settings.from_config({"epochs": 3, "epoch_num": 4})


def test_per_source_keys_line_up_with_the_sources():
    read = Settings.from_config(
        {
            "pretrained_model": ["a", None, "b"],
            "load_static_weights": False,
            "pretrained_into": ["Teacher", "Helper", None],
        }
    )
    assert read.pretrained_model == ("a", "b")
    assert read.load_static_weights == (False, False)
    assert read.pretrained_into == ("Teacher", None)
    assert read.pretrained_sha256 == (None, None)


def test_a_per_source_list_of_another_length_is_an_error():
    with pytest.raises(ConfigError, match="load_static_weights has 1 entries"):
        Settings.from_config({"pretrained_model": ["a", "b"], "load_static_weights": [True]})


@pytest.mark.parametrize(
    ("value", "patterns"), [(True, (".*",)), (False, ()), ("fc", ("fc",)), (["a", "b"], ("a", "b"))]
)
def test_fresh_state_takes_a_flag_or_patterns(value, patterns):
    assert Settings.from_config({"fresh_state": value}).fresh_state == patterns


def test_zero_turns_an_interval_or_a_limit_off():
    assert Settings.from_config({"save_batch_step": 0, "keep_checkpoint_max": 0}) == Settings()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("epoch_num", 2.5),
        ("epoch_num", True),
        ("keep_best", -1),
        ("save_seconds", float("nan")),
        ("auto_resume", "maybe"),
        ("checkpoints", ["a", "b"]),
        ("pretrained_model", True),
        ("ignore_params", ["fc("]),
        ("rename_params", ["a"]),
        ("rename_params", {"a": r"\2"}),
        ("pretrained_sha256", "abc"),
        ("main_indicator_mode", "highest"),
        ("allow_classes", "Namespace"),
    ],
)
def test_a_wrong_type_is_an_error_that_names_the_key(key, value):
    with pytest.raises(ConfigError, match=f"Global.{key} is .* must be"):
        Settings.from_config({"Global": {key: value}})


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ({"Global": {"pretrained_modle": "x"}}, "'pretrained_model'"),
        ({"Global": {"Auto-Resume": True}}, "'auto_resume'"),
        ({"Global": {}, "checkpoints": "x"}, "Global.checkpoints"),
        ({"global": {"checkpoints": "x"}}, "'Global'"),
    ],
)
def test_a_stray_key_is_reported_with_the_nearest(config, meant, caplog):
    assert Settings.from_config(config) == Settings()
    assert meant in caplog.text


def test_other_projects_own_keys_pass_in_silence(caplog):
    theirs = ["eval_batch_step", "eval_interval", "print_batch_step", "save_inference_dir", 3]
    assert Settings.from_config(dict.fromkeys(theirs, 1)) == Settings()
    assert not caplog.text


def test_every_key_is_a_setting_and_is_documented():
    manual = (Path(__file__).parents[2] / "docs/config.md").read_text(encoding="utf-8")
    assert {field.name for field in dataclasses.fields(Settings)} >= set(keys.KEYS)
    assert [key for key in keys.SPELLINGS if f"`{key}`" not in manual] == []
