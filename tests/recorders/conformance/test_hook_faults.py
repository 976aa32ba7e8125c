"""A fault anywhere in a recorder ends the recording, and never the program."""

import random
import re
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

import tracediff
from tests.recorders.conformance.models import X, half_square, two_layers
from tracediff.capture.hooks import guard

pytestmark = pytest.mark.slow

# A framework calls these, and all that they do is hand over to the guard or to the program.
HANDOVERS = re.compile(
    r""" .*<(lambda|genexpr|\w+comp)> | .*watch_gradient\..* | .*\.find_spec | log
    | .*\.(wrapper|intercept|observed|recorded|transform|counted|receive|send|send_batch|update_of)
    | hook_modules.*call | hook_kernels.*run | (Calls|KernelCalls)\.(run|_receive_gradient)
    | OperationWatcher\.__torch_function__ | Kernel\.__call__ | FunctionalGradients\.differentiate
    | (Session|Channel)\.(log|is_open|is_forked)
    | CompiledEvents\.(resume|_trace_log) | TorchTensors\.(_pass_on|unscaled)
    """,
    re.VERBOSE,
)
CORE_SAMPLE = 12


class PlantedError(Exception):
    pass


@contextmanager
def watching(on_call):
    def trace(frame, *_):
        module = frame.f_globals.get("__name__", "")
        is_ours = module.startswith("tracediff") and module != guard.__name__
        if is_ours and not HANDOVERS.fullmatch(frame.f_code.co_qualname):
            on_call((module, frame.f_code.co_qualname))

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def raising_in(function, turn):
    calls = Counter()

    def on_call(called):
        calls[called] += 1
        if called == function and calls[called] == turn:
            raise PlantedError("hunter2")

    return watching(on_call)


def test_each_hook_raises_in_turn_and_the_results_stay(trainer, record):
    double = tracediff.kernel(lambda x: x + x, name="double")

    def program():
        model, x = two_layers(trainer), trainer.tensor(X)
        doubled = double(x)
        tracediff.log("doubled", doubled)
        weights = trainer.train(model, half_square, [[doubled]] * 2, "Adam", clip=0.5)
        return {name: weight.tobytes() for name, weight in weights.items()}

    plain, calls, chance = program(), Counter(), random.Random(0)
    for _ in range(2):  # Some functions run only once in a process.
        calls.clear()
        with record(activation_grads=True), watching(lambda called: calls.update([called])):
            assert program() == plain
    hooks = sorted(function for function in calls if not function[0].startswith("tracediff."))
    core = sorted(calls.keys() - hooks)
    stopped = 0
    for function in hooks + chance.sample(core, CORE_SAMPLE):
        turn = chance.randint(1, calls[function])
        with record(activation_grads=True) as made, raising_in(function, turn):
            assert program() == plain, function
        stopped += not made.trace.complete
        assert made.trace.complete or "raised PlantedError at tracediff" in made.trace.ending
        assert "hunter2" not in made.trace.ending
    assert stopped > 0.9 * (len(hooks) + CORE_SAMPLE)
