"""The benchmark runs. Its figures are for a quiet machine, and are not looked at here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / "tools"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="The benchmark reads /proc"),
]


def test_every_contender_runs_on_a_tiny_workload(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    from benchmarks import peers, report, timing, workloads

    monkeypatch.setitem(workloads.WORKLOADS, "small", lambda: workloads.small(20))
    monkeypatch.setattr(timing.os, "sync", lambda: None)  # It would wait for other tests' files.
    results = peers.compare(timing.Setup("small", tmp_path, 1, "false"))
    assert "| save: safetensors |" in report.table("small", results)


def test_a_save_crosses_the_simulated_link_once(tmp_path, device_env):
    options = ["--rounds", "1", "--dir", tmp_path, "--json", tmp_path / "results.json"]
    command = [sys.executable, TOOLS / "benchmark.py", "device", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    device = json.loads((tmp_path / "results.json").read_text("utf-8"))["device"]
    assert device["over the link in a save, MB"] == pytest.approx(device["state, MB"], rel=0.01)
