import pytest
from cli.command_line import run

pytestmark = pytest.mark.slow


def test_each_device_is_tried(device_env, tmp_path, monkeypatch):
    monkeypatch.setattr("ppckpt.doctor.command.try_directory", lambda scratch: [])
    for name, value in device_env.items():
        monkeypatch.setenv(name, value)
    checks = run("doctor", tmp_path, "--json").json["checks"]
    statuses = {check["subject"]: check["status"] for check in checks}
    assert statuses == dict.fromkeys(["checkpoint", "cpu", "sim:0", "sim:1"], "ok"), checks
