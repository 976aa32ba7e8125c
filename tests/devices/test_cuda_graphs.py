"""Hand-made CUDA graphs: real ones on a GPU, and a stand-in everywhere."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import tracediff
from tests.devices.emulation import GraphOnCpu
from tests.toys import net, tokens
from tracediff_torch import tensors

BATCHES = [tokens(seed=seed) for seed in (1, 2, 3)]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", GraphOnCpu)
        monkeypatch.setattr(torch.cuda, "graph", capturing)
    return request.param


@contextmanager
def capturing(graph):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "host_tensor", lambda _: pytest.fail("a copy to the host"))
        graph.capture_begin()
        yield
        graph.capture_end()


def captured(function, *args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*args)
    return graph


@pytest.fixture
def reference(tmp_path):
    model = net()
    with tracediff.record(tmp_path / "reference"), torch.no_grad():
        for batch in BATCHES:
            model(batch)
    return tmp_path / "reference"


def in_a_graph(path, model, device, fed=BATCHES):
    model, static = model.to(device), tokens(seed=9).to(device)
    with tracediff.record(path), torch.no_grad():
        for _ in range(2):
            model(static)
        graph = captured(model, static)
        for batch in fed:
            static.copy_(batch)
            graph.replay()
    return path


def test_each_run_of_a_graph_is_recorded(tmp_path, device, reference):
    candidate = tracediff.open(in_a_graph(tmp_path / "t", net(), device))
    report = tracediff.compare(reference, candidate)
    assert report.passed, report
    assert "ran in a CUDA graph" in candidate.notes[0]


def test_a_fault_inside_a_graph_is_found(tmp_path, device, reference):
    model = net()
    model.blocks[1].function = torch.nn.functional.silu
    report = tracediff.compare(reference, in_a_graph(tmp_path / "t", model, device))
    assert report.first_divergence.reference == "blocks.1"


def test_a_graph_that_is_run_on_a_stale_input_fails(tmp_path, device, reference):
    candidate = in_a_graph(tmp_path / "t", net(), device, fed=BATCHES[:1] * 3)
    assert tracediff.compare(reference, candidate).verdict == "fail"


def test_kernels_and_logged_tensors_in_a_graph(tmp_path, device):
    double, x = tracediff.kernel(lambda x: 2 * x, name="double"), torch.ones(3, device=device)
    with tracediff.record(tmp_path / "t"):
        graph = captured(lambda: tracediff.log("sum", double(x) + 1))
        for value in (2, 3):
            x.fill_(value)
            graph.replay()
    found = [entry.read() for entry in tracediff.open(tmp_path / "t") if entry.stage != "results"]
    np.testing.assert_array_equal(found, np.repeat([[2], [4], [5], [3], [6], [7]], 3, axis=1))


def test_training_in_a_graph_stops_the_recording_and_not_the_program(tmp_path, device):
    model, batch = net(1).to(device), tokens().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()

    refusal = pytest.raises(tracediff.TracediffError, match="CUDA graphs turned off")
    with refusal, tracediff.record(tmp_path / "t"):
        step()
        graph = captured(step)
        before = model.head.bias.clone()
        graph.replay()
    assert not model.head.bias.equal(before)
    assert tracediff.compare(tmp_path / "t", tmp_path / "t").verdict == "inconclusive"


def test_a_graph_from_before_the_recording_needs_a_call_around_it_or_a_log(tmp_path, device):
    x, y = torch.ones(3, device=device), torch.zeros(3, device=device)
    graph = captured(lambda: y.copy_(2 * x))
    with tracediff.record(tmp_path / "inside"):
        tracediff.kernel(lambda x: graph.replay() or y, name="double")(x)
    with tracediff.record(tmp_path / "logged"):
        graph.replay()
        tracediff.log("y", y)
    assert all(tracediff.open(tmp_path / name).complete for name in ("inside", "logged"))
    refusal = pytest.raises(tracediff.TracediffError, match="before the recording began")
    with refusal, tracediff.record(tmp_path / "unseen"):
        tracediff.log("x", x)
        graph.replay()
    assert not tracediff.open(tmp_path / "unseen").complete


@pytest.mark.parametrize(("factor", "verdict"), [(2, "pass"), (2.01, "fail")])
def test_a_fault_in_an_unseen_graph_shows_in_its_logged_result(tmp_path, device, factor, verdict):
    x, y = torch.ones(3, device=device), torch.zeros(3, device=device)
    graph = captured(lambda: y.copy_(factor * x))
    with tracediff.record(tmp_path / "a"):
        tracediff.log("y", 2 * x)
    with tracediff.record(tmp_path / "b"):
        graph.replay()
        tracediff.log("y", y)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == verdict
