"""Has a writer of `projects.py` write its run."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import projects
import pytest
from ranks_launcher import private_network

import ppckpt


def writers(*names):
    """As test parameters. `-k own_code` selects those that run a project's own code."""
    return [
        name
        if "like" in name
        else pytest.param(name, id=f"own_code_{name}", marks=pytest.mark.slow)
        for name in names
    ]


def write_run(writer, folder):
    """Returns the run's directory, and the state of its job at the end."""
    if "like" in writer:
        job = projects.Job()
        getattr(projects, writer)(job, folder / "run")
        return folder / "run", job.state()
    run_script("projects.py", folder, writer)
    return folder / "run", pickle.loads((folder / "state").read_bytes())


def run_script(script, folder, *arguments, python=sys.executable, variable="PPCKPT_PROJECTS"):
    """Run a script of this folder with the packages that `variable` names. Returns its output."""
    if not (installed := os.environ.get(variable)):
        pytest.skip(f"{variable} does not name the folder that .ci/layouts installs")
    if not private_network():
        pytest.skip("the projects' code is run only where it can be kept off the network")
    command = [*private_network(), python, Path(__file__).with_name(script), *arguments, folder]
    paths = os.pathsep.join([installed, str(Path(ppckpt.__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": paths, "HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
