"""A signal handler's error reaches the program, wherever the signal lands."""

import signal
from functools import partial

import pytest
import torch

import tracediff
from tests.toys import net, tokens
from tracediff.trace.writer import TraceWriter

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")


def time_out(message, *_):
    raise TimeoutError(message)


HANDLER = partial(time_out, "too slow")


@pytest.fixture(autouse=True)
def handler_restored():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


def signal_in_write(monkeypatch, turn):
    turns, add = iter(range(10**6)), TraceWriter.add_entry

    def interrupted(*args, **kwargs):
        if next(turns) == turn:
            signal.raise_signal(signal.SIGUSR1)
        return add(*args, **kwargs)

    monkeypatch.setattr(TraceWriter, "add_entry", interrupted)


@pytest.mark.parametrize("is_set_before", [True, False])
@pytest.mark.parametrize("turn", [0, 1, 9, 10, 11, 14, 21])
def test_it_is_raised_and_the_recording_goes_on(record, monkeypatch, turn, is_set_before):
    model = net(depth=1)
    signal_in_write(monkeypatch, turn)
    if is_set_before:
        signal.signal(signal.SIGUSR1, HANDLER)
    with record() as made:
        if not is_set_before:
            signal.signal(signal.SIGUSR1, HANDLER)
        with pytest.raises(TimeoutError, match="too slow"):
            tracediff.log("first", 1.0)
            model(tokens())
        output = model(tokens(seed=1))
    assert made.trace.complete
    assert torch.equal(torch.tensor(made.entries("logits")[-1].read()), output)


def test_the_program_sees_its_own_handlers(record):
    with record():
        signal.signal(signal.SIGUSR1, HANDLER)
        assert signal.getsignal(signal.SIGUSR1) is HANDLER
        assert signal.signal(signal.SIGUSR1, HANDLER) is HANDLER
        tracediff.log("x", 1.0)
    assert signal.getsignal(signal.SIGUSR1) is HANDLER
