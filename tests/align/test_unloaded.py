"""A port that groups its weights otherwise, and has not loaded all of them or is not finished."""

import pytest
import torch
from torch import nn

import tracediff
from benchmarks.ports.in_process import checked
from benchmarks.ports.port import Port
from benchmarks.ports.replaying import replayed
from tests.toys import run
from tracediff.report.report import Report
from tracediff.report.result import Result

pytestmark = pytest.mark.slow

X = torch.randn(1, 6, 16, generator=torch.Generator().manual_seed(0))


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(16))

    def forward(self, x):
        return self.gamma * x


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.norm.weight.data.uniform_()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.scale = Scale()

    def forward(self, x):
        h = self.norm(x)
        return x + self.scale(self.out(attend(self.query(h), self.key(h), self.value(h))))


class Ported(nn.Module):
    """It fuses the three projections, and has the scale inline."""

    def __init__(self, sign=1):
        super().__init__()
        self.ln, self.qkv, self.o = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.gain, self.sign = nn.Parameter(torch.ones(16)), sign

    def forward(self, x):
        return x + self.gain * self.o(attend(*self.qkv(self.sign * self.ln(x)).chunk(3, -1)))

    def load(self, layer):
        self.ln.load_state_dict(layer.norm.state_dict())
        self.o.load_state_dict(layer.out.state_dict())
        for name, fused in self.qkv.named_parameters():
            fused.data = torch.cat(
                [getattr(x, name) for x in (layer.query, layer.key, layer.value)]
            )
        return self


def layers():
    torch.manual_seed(0)
    return nn.Sequential(Layer(), Layer())


def check(folder, port):
    def call(build):
        model = build()
        with torch.no_grad():
            model(X)

    return Report(Result([checked(lambda: call(layers), lambda: call(port), folder)]))


def test_fused_and_inline_weights_are_named_and_the_logic_is_checked(tmp_path):
    text = str(check(tmp_path, lambda: torch.manual_seed(1) and nn.Sequential(Ported())))
    assert "with the reference's weights, unfinished: agrees through 0;" in text, text
    assert "another form" not in text


def test_a_fault_beside_a_fused_weight_may_be_the_guess_at_its_order(tmp_path):
    text = str(check(tmp_path, lambda: torch.manual_seed(1) and nn.Sequential(Ported(-1))))
    assert "NOT RUN: the logic was not checked: nothing shows" in text, text


def test_an_inline_gain_that_is_not_loaded_is_not_said_to_be_lacking(tmp_path):
    report = check(tmp_path, lambda: nn.Sequential(*(Ported().load(x) for x in layers())))
    first = report.first_divergence
    assert (first.reference, first.candidate, first.kind) == ("0.scale.gamma", "0.gain", "weights")
    assert "not loaded" in first.cause


def test_a_module_that_was_ported_inline_is_not_next(tmp_path):
    port = Ported().load(layers()[0])
    port.gain.data = layers()[0].scale.gamma.data
    for name, model in (("a", layers()), ("b", nn.Sequential(port))):
        with tracediff.record(tmp_path / name), torch.no_grad():
            model(X)
    assert "next      1 (Layer)" in str(tracediff.compare(tmp_path / "a", tmp_path / "b"))


class Stem(nn.Module):
    def __init__(self, is_whole, activation=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.activation = nn.Linear(16, 16), activation
        self.last = nn.Linear(16, 16) if is_whole else None

    def forward(self, x):
        x = self.activation(self.first(x))
        return self.last(x + 1) if self.last else x


@pytest.mark.parametrize(("activation", "is_right"), [(torch.tanh, True), (torch.relu, False)])
def test_a_port_may_stop_after_a_function_between_two_modules(tmp_path, activation, is_right):
    traces = run(tmp_path / "a", Stem(True), X), run(tmp_path / "b", Stem(False, activation), X)
    assert (tracediff.compare(*traces).first_divergence.kind == "unfinished") == is_right


def test_a_replay_is_not_judged_by_the_output_that_it_was_fed(tmp_path):
    def port():
        model = Stem(False)

        def main():
            _output = model(X)

        return Port(model, main)

    reference = run(tmp_path / "a", Stem(True), X)
    replay = replayed(reference, port, tmp_path / "b", isolate=True)
    assert tracediff.compare(reference, replay).verdict == "fail"
