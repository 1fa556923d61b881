import paddle
import pytest
from paddle.optimizer import lr
from rigs import MODES, Rig, assert_same

import ppckpt
from ppckpt import MismatchError

SCHEDULERS = {
    "CosineAnnealingDecay": lambda: lr.CosineAnnealingDecay(0.1, 9),
    "CosineAnnealingWarmRestarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 2, T_mult=2),
    "CyclicLR": lambda: lr.CyclicLR(0.01, 0.1, 3),
    "ExponentialDecay": lambda: lr.ExponentialDecay(0.1, 0.9),
    "InverseTimeDecay": lambda: lr.InverseTimeDecay(0.1, 0.5),
    "LambdaDecay": lambda: lr.LambdaDecay(0.1, lambda step: 0.9**step),
    "LinearLR": lambda: lr.LinearLR(0.1, 10),
    "LinearWarmup": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 9), 3, 0, 0.1),
    "MultiStepDecay": lambda: lr.MultiStepDecay(0.1, [2, 8]),
    "MultiplicativeDecay": lambda: lr.MultiplicativeDecay(0.1, lambda step: 0.9),
    "NaturalExpDecay": lambda: lr.NaturalExpDecay(0.1, 0.1),
    "NoamDecay": lambda: lr.NoamDecay(16, 4),
    "OneCycleLR": lambda: lr.OneCycleLR(0.1, 30),
    "PiecewiseDecay": lambda: lr.PiecewiseDecay([2, 8], [0.1, 0.01, 0.001]),
    "PolynomialDecay": lambda: lr.PolynomialDecay(0.1, 4, cycle=True),
    "ReduceOnPlateau": lambda: lr.ReduceOnPlateau(0.1, patience=1, cooldown=1),
    "StepDecay": lambda: lr.StepDecay(0.1, 3),
}


def advance(scheduler, steps):
    rates = []
    for _ in range(steps):
        rates.append(scheduler())
        scheduler.step(1.0) if isinstance(scheduler, lr.ReduceOnPlateau) else scheduler.step()
    return rates


def save(rig, directory, writer="ppckpt"):
    if writer == "ppckpt":
        return ppckpt.save_model(*rig.parts, directory)
    paddle.save(rig.model.state_dict(), f"{directory}/latest.pdparams")
    paddle.save(rig.optimizer.state_dict(), f"{directory}/latest.pdopt")


def trained(mode, rate):
    rig = Rig(mode, rate=rate)
    scheduler, rig.scheduler = rig.scheduler, None
    rig.train(0)
    if scheduler:
        advance(scheduler, 7)
    return rig


def test_every_scheduler_of_paddle_is_covered():
    assert set(lr.__all__) - {"LRScheduler"} == set(SCHEDULERS)


@pytest.mark.filterwarnings("error:There are some unused values")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    ("mode", "writer"), [("dygraph", "ppckpt"), ("static", "ppckpt"), ("dygraph", "paddle")]
)
def test_every_scheduler_resumes_exactly(tmp_path, caplog, name, mode, writer):
    first, second = SCHEDULERS[name](), SCHEDULERS[name]()
    save(trained(mode, first), tmp_path, writer)
    ppckpt.init_model({"checkpoints": tmp_path}, *Rig(mode, rate=second).parts)
    assert advance(second, 12) == advance(first, 12)
    assert "edited" not in caplog.text


def test_a_scheduler_among_the_extras_resumes_exactly(tmp_path):
    first, second = (SCHEDULERS["CosineAnnealingWarmRestarts"]() for _ in range(2))
    advance(first, 7)
    ppckpt.save_model(*Rig().parts, tmp_path, extras={"momentum": first})
    ppckpt.init_model({"checkpoints": tmp_path}, *Rig().parts, extras={"momentum": second})
    assert advance(second, 12) == advance(first, 12)


@pytest.mark.parametrize(
    ("mode", "writer"), [("dygraph", "ppckpt"), ("static", "ppckpt"), ("dygraph", "paddle")]
)
@pytest.mark.parametrize(
    ("saved", "named"), [(SCHEDULERS["StepDecay"], "StepDecay"), (lambda: 0.1, "float")]
)
def test_another_schedule_is_refused_or_restarted(tmp_path, mode, writer, saved, named):
    first = trained(mode, saved())
    save(first, tmp_path, writer)
    rig, config = Rig(mode, rate=SCHEDULERS["LinearWarmup"]()), {"checkpoints": tmp_path}
    with pytest.raises(MismatchError, match=f"(?s){named}.*LinearWarmup.*restart"):
        ppckpt.init_model(config, *rig.parts)
    ppckpt.init_model({**config, "lr_on_resume": "restart"}, *rig.parts)
    assert advance(rig.scheduler, 5) == advance(SCHEDULERS["LinearWarmup"](), 5)
    assert_same(rig.weights(), first.weights())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("choice", ["saved", "config"])
@pytest.mark.parametrize(
    "make",
    [
        lambda new: lr.StepDecay(0.5 if new else 0.1, 3),
        lambda new: lr.CosineAnnealingDecay(0.1, 40 if new else 20),
        lambda new: lr.LinearWarmup(lr.CosineAnnealingDecay(0.5 if new else 0.1, 20), 2, 0, 0.1),
        lambda new: lr.ReduceOnPlateau(0.5 if new else 0.1, patience=1),
    ],
)
def test_an_edited_schedule_says_which_value_is_in_force(tmp_path, caplog, mode, choice, make):
    save(trained(mode, make(False)), tmp_path)
    rig = Rig(mode, rate=make(True))
    ppckpt.init_model({"checkpoints": tmp_path, "lr_on_resume": choice}, *rig.parts)
    assert f"The {'new' if choice == 'config' else 'saved'} values are in force" in caplog.text
    expected = advance(make(choice == "config"), 12)[7:]
    assert advance(rig.scheduler, 5) == pytest.approx(expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("choice", "rate"), [("saved", 0.1), ("config", 0.5)])
def test_an_edited_constant_rate_says_which_value_is_in_force(tmp_path, caplog, mode, choice, rate):
    save(trained(mode, 0.1), tmp_path)
    reference, rig = Rig(mode, rate=rate), Rig(mode, rate=0.5)
    ppckpt.init_model({"checkpoints": tmp_path, "lr_on_resume": "restart"}, *reference.parts)
    ppckpt.init_model({"checkpoints": tmp_path, "lr_on_resume": choice}, *rig.parts)
    assert "was 0.1 and is now 0.5" in caplog.text
    assert_same(rig.train(1).weights(), reference.train(1).weights())


def test_a_rate_edited_since_a_set_from_paddle_takes_effect_at_once(tmp_path, caplog):
    save(trained("dygraph", lr.CosineAnnealingDecay(0.1, 20)), tmp_path, "paddle")
    rig = Rig(rate=lr.CosineAnnealingDecay(0.5, 20))
    ppckpt.init_model({"checkpoints": tmp_path}, *rig.parts)
    assert "The new values are in force" in caplog.text
    expected = advance(lr.CosineAnnealingDecay(0.5, 20), 10)[7:]
    assert advance(rig.scheduler, 3) == pytest.approx(expected)


def test_a_static_set_from_paddle_says_that_it_lacks_the_scheduler(tmp_path, caplog):
    first = trained("static", lr.StepDecay(0.1, 3))
    paddle.static.save(first.model, f"{tmp_path}/old")
    rig = Rig("static", rate=lr.StepDecay(0.1, 3))
    ppckpt.init_model({"checkpoints": tmp_path}, *rig.parts)
    assert "not its scheduler's position" in caplog.text
    assert_same(rig.weights(), first.weights())
