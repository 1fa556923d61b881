"""`ppckpt run` itself. tests/suites has the trainers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ppckpt

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "ppckpt", "run"]


def environment(*path):
    folders = [*path, Path(ppckpt.__file__).parent.parent]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}


def run(*words, path=()):
    how = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run([*RUN, *words], env=environment(*path), **how)


def test_the_command_keeps_its_arguments_and_its_status():
    code = "import sys; print(sys.argv[1:]); sys.exit(7)"
    ended = run(sys.executable, "-c", code, "-o", "a b", "--help", "--", "--auto-resume")
    assert (ended.returncode, ended.stderr) == (7, "")
    assert ended.stdout.strip() == str(["-o", "a b", "--help", "--", "--auto-resume"])


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send SIGTERM")
def test_a_signal_reaches_the_command():
    code = "import signal, sys; signal.signal(15, lambda *_: sys.exit(75)); print(); signal.pause()"
    command = [*RUN, sys.executable, "-uc", code]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 75


def test_a_process_without_a_trainer_imports_nothing_more():
    code = "import sys; print([sorted(set(sys.modules) - {'sitecustomize'}), sys.path])"
    alone = subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True)
    assert run(sys.executable, "-c", code).stdout == alone


def test_the_command_starts_without_numpy_or_yaml():
    command = [sys.executable, "-X", "importtime", *RUN[1:], sys.executable, "-c", "pass"]
    imports = subprocess.run(command, env=environment(), capture_output=True, text=True).stderr
    assert "ppckpt.cli" in imports and "numpy" not in imports and "yaml" not in imports


def test_the_users_sitecustomize_still_runs_also_under_a_second_ppckpt_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    code = "import sys, sitecustomize; print(sys.runs, sitecustomize.__file__)"
    ended = run(*RUN, sys.executable, "-c", code, path=[tmp_path])
    assert ended.stdout.strip() == f"1 {tmp_path / 'sitecustomize.py'}"


def test_the_hooks_and_the_flags_reach_a_grandchild(tmp_path):
    (tmp_path / "paddleseg/core").mkdir(parents=True)
    (tmp_path / "paddleseg/core/train.py").write_text("def train(save_dir): print('trained')")
    child = (
        "from paddleseg.core.train import train; from ppckpt.config.flags import keys_in_force;"
        f"import json; train({str(tmp_path / 'run')!r}); print(json.dumps(keys_in_force()))"
    )
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    flags = ["--auto-resume", "--save-batch-step=5", "-o", "Global.keep_best=2"]
    ended = run(*flags, sys.executable, "-c", code, path=[tmp_path])
    trained, keys = ended.stdout.splitlines()
    assert json.loads(keys) == {"auto_resume": True, "save_batch_step": 5, "keep_best": 2}
    assert trained == "trained"
    assert "ppckpt is off for PaddleSeg, because train() in" in ended.stderr


@pytest.mark.skipif("site-packages" not in ppckpt.__file__, reason="needs ppckpt's wheel")
def test_the_hooks_outlive_a_script_that_replaces_pythonpath(tmp_path):
    (tmp_path / "paddleseg/core").mkdir(parents=True)
    (tmp_path / "paddleseg/core/train.py").write_text("def train(save_dir): pass")
    child = "from paddleseg.core.train import train; print(type(train).__name__)"
    code = (
        f"import os, subprocess, sys; os.environ['PYTHONPATH'] = {str(tmp_path)!r};"
        f"subprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert run(sys.executable, "-c", code).stdout.strip() == "FunctionWrapper"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "function"


def test_the_flags_reach_our_fit_and_draw_a_warning_from_paddles(tmp_path):
    code = f"""if True:
        import paddle
        from ppckpt.compat.hapi import Model
        for name, kind in (("ours", Model), ("theirs", paddle.Model)):
            model = kind(paddle.nn.Linear(1, 1))
            model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), paddle.nn.MSELoss())
            data = paddle.io.TensorDataset([paddle.ones([2, 1])] * 2)
            model.fit(data, save_dir={str(tmp_path)!r} + "/" + name)
    """
    ended = run("--save-batch-step=1", sys.executable, "-c", code)
    assert ended.stderr.count("no effect on paddle.Model.fit") == 1, ended.stderr
    assert [path.parent.name for path in tmp_path.glob("*/step-1.pdparams")] == ["ours"]
    assert (tmp_path / "theirs/final.pdparams").exists()


def test_another_projects_tools_program_is_left_alone(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").touch()
    (tmp_path / "tools/program.py").write_text("def train(): pass")
    code = (
        "import ppckpt, sys; ppckpt.hook_trainers(); import tools.program as program;"
        "print(type(program.train).__name__, 'paddle' in sys.modules)"
    )
    how = {"env": environment(tmp_path), "cwd": tmp_path, "text": True}
    assert subprocess.check_output([sys.executable, "-c", code], **how).split() == [
        "function",
        "False",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a command"),
        ([""], "Name a command"),
        (["--auto-resume", "true", "python"], "takes no value"),
        (["-o", "keep_best=1", "keep_every=2", "python"], "Put -o before each key"),
        (["python train.py"], "without quotes"),
        (["no-such-program"], "Cannot run no-such-program"),
        (["tools/no_such_script.py"], "Put python before a script"),
        (["--save-batch-step", "often", "python"], "save_batch_step is 'often'"),
        (["-o", "auto_resum=true", "python"], "auto_resume?"),
        (["-o", "colour=red", "python"], "no key 'colour'"),
        (["--restarts", "-1", "python"], "whole number"),
    ],
)
def test_a_wrong_call_says_what_to_do(words, message):
    ended = run(*words)
    assert ended.returncode == 2 and message in ended.stderr
