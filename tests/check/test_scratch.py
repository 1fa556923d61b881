"""What a job's own code does to its run under `ppckpt check`. It needs no Paddle."""

import os
import subprocess
import sys

import pytest

from ppckpt.check.records import VARIABLE, Limits, Plan

JOB = """
from ppckpt.check.startup import install
install()
import os, pathlib, shutil, tempfile
run = pathlib.Path("run")

with open("run/train.log", "a") as log:
    log.write(" new")
assert (run / "train.log").read_text() == "old new"
(run / "config.yml").write_text("new")
assert (run / "labels.txt").read_text() == "old"
os.makedirs("run/a/b")
with tempfile.NamedTemporaryFile("w", dir="run/a/b", delete=False) as file:
    file.write("new")
os.replace(file.name, "run/labels.txt")
assert open("run/labels.txt").read() == "new" and os.listdir("run/a/b") == []
shutil.copy2("run/config.yml", "run/a/copy.yml")
assert (run / "a" / "copy.yml").is_file()
assert {"a", "best", "train.log"} <= set(os.listdir("run"))
assert {"a", "best", "train.log"} <= {path.name for path in run.glob("*")}
os.rename("run/best/model.pdparams", "run/moved.pdparams")
os.remove("run/best/model.pdparams")
shutil.rmtree("run/best")
shutil.rmtree("run")
os.rename("run", "run.old")
shutil.rmtree("../work")

pathlib.Path("elsewhere.pdparams").write_text("new")
pathlib.Path("notes.txt").write_text("new")
"""


@pytest.mark.slow
def test_the_job_sees_its_own_changes_and_the_run_gets_none(tmp_path):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    names = ["train.log", "config.yml", "labels.txt", "best/model.pdparams", ".ppckpt/lock"]
    files = [work / "elsewhere.pdparams", *(work / "run" / name for name in names)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("old")
    before = set(work.rglob("*"))
    scratch.mkdir()
    plan = Plan(str(scratch), "unbroken", os.getpid(), Limits(1, 1, 0, 1))
    environment = {**os.environ, VARIABLE: str(plan.write())}
    subprocess.run([sys.executable, "-c", JOB], cwd=work, env=environment, check=True)
    assert {file.read_text() for file in files} == {"old"}
    assert set(work.rglob("*")) == before | {work / "notes.txt"}
