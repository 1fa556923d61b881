"""Explains a difference: what it is, its likely cause, and the way out."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ppckpt.check.compare import Difference, differing
from ppckpt.check.records import Digests, Trace, Update
from ppckpt.check.variables import GENERATOR, WEIGHTS
from ppckpt.cli.terminal import counted
from ppckpt.errors import some_of

_SAVE_IT = "Keep it in a dict, or an object with state_dict(), that is among the extras."
_SEED_EACH_STEP = "Use ppckpt.Loop, or call ppckpt.seed_step(seed, step) before each step."
_KEEP_THE_POSITION = (
    "Use ppckpt.Loop. In a loop of your own, put a ResumableBatchSampler among the extras, and "
    "save the number of finished epochs and the step in `states`."
)


@dataclass
class Diagnosis:
    cause: str  # One word for programs. docs/check.md lists them.
    explanation: str
    way_out: str
    suspects: list[str] = field(default_factory=list)  # Attributes, variables or generators.


def describe(difference: Difference) -> str:
    """Say what differs first."""
    names, when = some_of(difference.names, 3), "after the update"
    if difference.is_at_resume:
        when = "before the first update"
    match difference.what:
        case "weights":
            return f"the weights differ {when}: {names}"
        case "optimizer":
            return f"the optimizer's state differs {when}: {names}"
        case "extras" | "copy":
            return f"the model is the same, but {names} differs"
        case "batch":
            return "the batch differs"
        case "rate":
            a, b = (some_of(f"{rate:.9g}" for rate in each.rate) for each in _updates(difference))
            return f"the learning rate is {b}, and was {a} in the unbroken run"
        case "position":
            a, b = (each.saves[difference.names[0]] for each in _updates(difference))
            return f"the resumed job has saved {b}, where the unbroken one saved {a}"
        case "length" if len(difference.sides.resumed) > difference.offset:
            return "the resumed job trains on, where the unbroken one has finished"
        case "length":
            return "the resumed job has finished, where the unbroken one trains on"
    return "the resumed job fails"


def diagnose(difference: Difference, resumed: Trace) -> Diagnosis:
    what, is_at_resume = difference.what, difference.is_at_resume
    if what == "failure":
        ending = "ran out of time" if resumed.timed_out else f"ended with status {resumed.status}"
        return Diagnosis("failure", f"It {ending}.", f"Its output ends with:\n{resumed.log}")
    if what == "weights" and is_at_resume:
        return _weights_not_restored(resumed)
    if what == "optimizer" and is_at_resume:
        return Diagnosis(
            "optimizer",
            "The optimizer's state was not restored.",
            "Pass this optimizer both when saving and when resuming, and do not build it anew "
            "after the resume.",
        )
    if what == "batch":
        return _other_batch(difference)
    if what == "rate":
        return Diagnosis(
            "schedule",
            "The schedule does not go on from where it was." + _restarted(difference),
            "Give the scheduler to the optimizer as its learning_rate, or put it among the extras. "
            "If the loop computes the rate, take its step from the checkpoint.",
            _reset_variables(difference),
        )
    if what in ("length", "position"):
        return Diagnosis(
            "position",
            "The job does not go on from the epoch and the step that it saved."
            + _restarted(difference),
            _KEEP_THE_POSITION,
            _reset_variables(difference),
        )
    if what == "copy":
        explanation = "These weights follow training, and the resume does not restore them."
        return Diagnosis("extra", explanation, "Pass them among the extras.", difference.names)
    if what == "extras":
        return Diagnosis(
            "extra",
            "An extra does not go on from where it was." + _restarted(difference),
            "Its state_dict() must hold all of its state, counters too, and its set_state_dict() "
            "must put all of that back.",
            _reset_variables(difference) or difference.names,
        )
    return _other_computation(difference)


def _updates(difference: Difference) -> tuple[Update, Update]:
    return difference.sides.unbroken[difference.offset], difference.sides.resumed[difference.offset]


def _weights_not_restored(resumed: Trace) -> Diagnosis:
    if not resumed.has_started:
        return Diagnosis(
            "no_resume",
            "The job saves, but it did not ask ppckpt to resume, so it starts over.",
            "Call init_model or Checkpointer.start() before the loop. If a flag makes the script "
            "resume, add it to the command.",
        )
    if not resumed.has_resumed:
        return Diagnosis(
            "no_resume",
            "The job did not find its checkpoint, so it starts over.",
            "Save into the directory that the job resumes from, the same at every start.",
        )
    return Diagnosis(
        "weights",
        "The checkpoint lacks these weights, or the job changes them after the resume.",
        "Pass every Layer that is trained as the model or among the extras. Initialise and load "
        "weights before the resume, and save after all that changes them in a step.",
    )


def _other_batch(difference: Difference) -> Diagnosis:
    sides, (ours, theirs) = difference.sides, _updates(difference)
    same = [each for each in sides.earlier + sides.unbroken if each.batch == theirs.batch]
    if same and theirs.batch:
        steps = same[0].step - ours.step
        when = f"{counted(abs(steps), 'step')} {'later' if steps > 0 else 'earlier'}"
        explanation = f"The position in the data is lost: the unbroken run had this batch {when}."
        return Diagnosis("data", explanation, _KEEP_THE_POSITION)
    if generators := _own_generators(difference):
        return Diagnosis(
            "generator",
            f"The data may draw from {some_of(generators, 3)}, a generator that is not restored.",
            "Seed it from the epoch or the step, or draw from the global generators under "
            "ppckpt.Loop.",
            generators,
        )
    explanation = "The data's position, order or random augmentation is not restored."
    if any(again.batch != theirs.batch for again in sides.again[difference.offset :][:1]):
        explanation = "The data's order or augmentation is another at each start: nothing seeds it."
    way_out = f"{_KEEP_THE_POSITION} Augment from index.seed, and seed any split of the data."
    return Diagnosis("data", explanation, way_out)


def _other_computation(difference: Difference) -> Diagnosis:
    """Explain an update that began from the same weights, batch and rate, and ended elsewhere."""
    ours, theirs = _updates(difference)
    layer = next(iter(differing(ours.outputs, theirs.outputs)), "")
    attribute = _lost_attribute(difference, layer)
    generator = _lost_generator(difference, layer)
    variable = _lost_variable(difference)
    # Several things may differ, most of them harmlessly. The Layer tells which to blame first.
    if ours.outputs and not layer:
        candidates = [_lost_gradients(difference), generator, variable, attribute]
    elif "Dropout" in layer or (generator and _belongs_to(generator.suspects[0], layer)):
        candidates = [generator, attribute, variable]
    else:
        candidates = [attribute, generator, variable]
    if difference.is_random:
        explanation = (
            "Two resumes differ by more than rounding explains, so the step probably draws from a "
            "generator that nothing seeds."
        )
        way_out = "Draw from the global generators, which a checkpoint holds."
        candidates = [generator, Diagnosis("generator", explanation, way_out)]
    if layer and "(" not in layer:  # Only the model's own Layers have a path.
        candidates.insert(0, _lost_weights(difference))
    unknown = Diagnosis(
        "unknown",
        "The step depends on state that is not saved, and that the check cannot see.",
        f"Look for a counter, a cache or a generator. {_SAVE_IT}",
    )
    diagnosis = next(filter(None, candidates), unknown)
    if layer:
        diagnosis.explanation += f" The first Layer whose output differs is {layer}."
    return diagnosis


def _lost_gradients(difference: Difference) -> Diagnosis | None:
    ours, theirs = _updates(difference)
    if difference.offset or theirs.passes >= ours.passes:
        return None
    return Diagnosis(
        "gradients",
        "Gradients had accumulated at the save, and a checkpoint does not hold them.",
        "Save only after optimizer.step() and clear_grad().",
    )


def _lost_weights(difference: Difference) -> Diagnosis | None:
    ours, theirs = (each.variables for each in _first_updates(difference))
    names = [name for name in differing(ours, theirs) if ours[name].startswith(WEIGHTS)]
    if not names:
        return None
    explanation = f"The step uses weights that the resume does not restore: {some_of(names, 3)}."
    return Diagnosis("extra", explanation, "Pass them among the extras.", names)


def _lost_attribute(difference: Difference, layer: str) -> Diagnosis | None:
    sides, (ours, theirs) = difference.sides, _first_updates(difference)
    names = _lasting_differences(difference, lambda update: update.attributes)
    names = [name for name in names if not ours.attributes[name].startswith((GENERATOR, WEIGHTS))]
    if sides.again:  # A clock differs in every process, and seldom steers training.
        unsteady = differing(theirs.attributes, sides.again[0].attributes)
        names = [name for name in names if name not in unsteady]
    if not names:
        return None
    names.sort(key=lambda name: not _belongs_to(name, layer))
    before, after = ours.attributes[names[0]], theirs.attributes[names[0]]
    values = f": it is {after}, and was {before}" if " " not in before + after else ""
    return Diagnosis(
        "attribute",
        f"The attribute {names[0]} is not restored{values}.",
        "Keep it in a persistable buffer (register_buffer), or in an object with state_dict() "
        "that is among the extras.",
        names,
    )


def _lost_generator(difference: Difference, layer: str) -> Diagnosis | None:
    if names := _own_generators(difference):
        names.sort(key=lambda name: not _belongs_to(name, layer))
        if "Dropout" not in layer or _belongs_to(names[0], layer):
            return Diagnosis(
                "generator",
                f"The generator {some_of(names, 3)} is not restored.",
                "Seed it from the step, save its state among the extras, or draw from the global "
                "generators, which a checkpoint holds.",
                names,
            )
    ours, theirs = _updates(difference)
    names = differing(ours.generators, theirs.generators)
    if not names and "Dropout" in layer:  # Paddle 2.6 does not show its generator's position.
        names = ["Paddle's"]
    if not names:
        return None
    explanation = (
        f"The step draws from {' and '.join(names)} global generator, which is in another state "
        "after the resume."
    )
    return Diagnosis("generator", explanation, _SEED_EACH_STEP, names)


def _lost_variable(difference: Difference) -> Diagnosis | None:
    if names := _reset_variables(difference):
        explanation = f"The step depends on state that is not saved.{_restarted(difference)}"
        return Diagnosis("variable", explanation, _SAVE_IT, names)
    return None


def _belongs_to(name: str, layer: str) -> bool:
    return name.startswith(layer.partition(" ")[0] + ".")


def _first_updates(difference: Difference) -> tuple[Update, Update]:
    """Lost state shows from the first update on, even if it matters only later."""
    return difference.sides.unbroken[0], difference.sides.resumed[0]


def _lasting_differences(difference: Difference, part: Callable[[Update], Digests]) -> list[str]:
    """List what differs after the resume, but for what the first step sets once and for all."""
    unbroken, resumed = difference.sides.unbroken, difference.sides.resumed
    names = differing(part(unbroken[0]), part(resumed[0]))
    later = [part(update) for update in unbroken[1:] + resumed[1:]]
    if not later:
        return names
    return [
        name for name in names if any(each.get(name) != part(unbroken[0])[name] for each in later)
    ]


def _own_generators(difference: Difference) -> list[str]:
    """List the job's own generators that differ, of those that training draws from."""
    sides = difference.sides
    ours, theirs = (each.variables | each.attributes for each in _updates(difference))
    first, last = (each.variables | each.attributes for each in (sides.first, sides.unbroken[-1]))
    names = [name for name in differing(ours, theirs) if ours[name].startswith(GENERATOR)]
    return [name for name in names if first.get(name) != last.get(name)]


def _reset_variables(difference: Difference) -> list[str]:
    """List the variables that training had changed, and that are as in a fresh start again."""
    sides = difference.sides
    if not (sides.unbroken and sides.resumed):
        return []
    names = _lasting_differences(difference, lambda update: update.variables)
    fresh, resumed = sides.first.variables, sides.resumed[0].variables
    return [name for name in names if resumed[name] == fresh.get(name)]


def _restarted(difference: Difference) -> str:
    names = _reset_variables(difference)
    return f" These variables are back at their first values: {some_of(names)}." if names else ""
