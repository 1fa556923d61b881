import json
import logging
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ppckpt.runs import provenance

SECRET = "hunter2-and-more"


def stored(config):
    return provenance.read(provenance.describe(config, 1))["config"]


@pytest.mark.parametrize(
    "config",
    [
        *(
            {name: SECRET}
            for name in ("password", "apiKey", "HF_TOKEN", "sk", "key", "use_auth_token")
        ),
        {"wandb": {"api-key": SECRET}},
        {"credentials": {"id": SECRET}},
        {"loggers": [{"aws_secret_access_key": SECRET}]},
        {"env": {"ANYTHING": SECRET}},
        {"dir": f"s3://user:{SECRET}@bucket/run"},
        {"dir": f"s3://user:a/b@{SECRET}@bucket/run"},
        {"dir": f"https://{SECRET}@example.org/w.pdparams"},
        {"dir": [f"https://example.org/w.pdparams?X-Amz-Signature={SECRET}"]},
        {f"ftp://user:{SECRET}@example.org": 1},
        {"database": f"host=db password={SECRET}"},
        {"cmd": f"up --token {SECRET} --fast"},
        {"cmd": f"up -v --api-key  '{SECRET}'"},
        {"cmd": ["up", "--password", SECRET]},
        {"header": f"Bearer {SECRET}"},
    ],
    ids=str,
)
def test_a_secret_is_not_stored(config):
    assert "hunter2" not in provenance.describe({"Global": config}, 1)


@pytest.mark.parametrize(
    "value", ["AKIA" + "A1" * 8, "hf_" + "aB1" * 11, "0a" * 20, "aB1/" * 10, "sk-" + "x" * 30]
)
def test_a_value_that_looks_like_a_secret_is_hidden_under_any_name(value):
    assert stored({"anything": value}) == {"anything": provenance.HIDDEN}
    words = provenance.redact_command(["train.py", value, f"Global.anything={value}"], [])
    assert value not in " ".join(words)


def test_ordinary_values_are_stored_as_they_are():
    config = {
        "max_token": 512,
        "pad_token": "<pad>",
        "tokenizer": "gpt2",
        "cmd": "up --steps 3 --no-auth --fast",
        "keep_keys": ["image", "label"],
        "use_auth": False,
        "pretrained_sha256": "0a" * 32,
        "url": "https://example.org:8080/models/v@2/ResNet50_vd_ssld_pretrained.pdparams",
        "path": "output/ResNet50_vd/best_model_of_2024_with_long_name",
        "模型": [{"Resize": {"size": [3, 32]}}],
    }
    assert stored(config) == config


def test_any_config_can_be_stored():
    config = {
        "path": Path("a"),
        "rate": np.float32(0.5),
        1: (2,),
        "thing": object(),
        "x": os.environ,
    }
    config["itself"] = config
    found = stored(config)
    assert found.pop("itself")["rate"] == 0.5
    assert found == {"path": "a", "rate": 0.5, "1": [2], "thing": "<object>", "x": "<hidden>"}


def test_a_command_loses_its_secrets_and_nothing_else(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "from-the-shell")
    words = "t.py --token a --password=b -o Global.secret=c Global.lr=0.1 --id from-the-shell"
    redacted = provenance.redact_command(words.split(), provenance.secrets_in_environment())
    assert " ".join(redacted).replace(provenance.HIDDEN, "*") == (
        "t.py --token * --password=* -o Global.secret=* Global.lr=0.1 --id *"
    )


def test_only_changed_values_are_listed(caplog):
    before = {"Global": {"lr": 0.1, "gone": 1, "same": float("nan"), "one": 1}, "ops": [{"a": 1}]}
    now = {"Global": {"lr": 0.2, "auto_resume": True, "same": float("nan"), "one": 1.0}}
    now["ops"] = [{"a": 2}]
    with caplog.at_level(logging.INFO, "ppckpt"):
        for saved in (None, "{", "[]", provenance.describe(None, 1), provenance.describe(now, 2)):
            provenance.log_changes(saved, provenance.describe(now, 1))
        provenance.log_changes(provenance.describe(before, 1), provenance.describe(now, 1))
    assert caplog.messages == [
        "The config has changed since the checkpoint was saved: Global.lr was 0.1 and is now 0.2; "
        "Global.gone was 1 and is now unset; ops.0.a was 1 and is now 2."
    ]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="It compares with git")
def test_the_commit_is_the_one_that_git_names(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        command = ["git", "-C", tmp_path / "repo", *identity, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    inside = tmp_path / "repo" / "tools"
    inside.mkdir(parents=True)
    git("init")
    assert provenance.git_commit(str(inside)) is None
    for change in (["status"], ["pack-refs", "--all"], ["checkout", "--detach"]):
        git("commit", "--allow-empty", "-m", json.dumps(change))
        git(*change)
        assert provenance.git_commit(str(inside)) == git("rev-parse", "HEAD")
    git("worktree", "add", "-b", "other", tmp_path / "other", "HEAD~")
    assert provenance.git_commit(str(tmp_path / "other")) == git("rev-parse", "HEAD~")
