"""Recording under torch.compile."""

from functools import partial

import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.checkpoint import checkpoint

import tracediff
from tests.recorders.torch_recorder.test_calls import Model, X

# The compiler hides this warning of its own, but not once warnings are errors.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor"),
]

PATHS = ["", "body", "body.0", "body.1"]


def _wrapped(model, **options):
    return torch.compile(model, **options)


def _in_a_function(model, **options):
    return torch.compile(lambda x: model(x), **options)


def _in_place(model, **options):
    model.compile(**options)
    return model


def _one_layer(model, **options):
    model.body = torch.compile(model.body, **options)
    return model


@pytest.mark.parametrize("compile", [_wrapped, _in_a_function, _in_place, _one_layer])
def test_code_compiled_before_recording_is_recorded_and_then_left_alone(record, compile):
    compiled = compile(Model(), backend="aot_eager", fullgraph=True)
    plain = compiled(X)
    with record() as made:
        recorded = compiled(X)
        compiled(X + 1)
    count = len(made.trace)
    assert torch.equal(recorded, plain)
    assert torch.equal(compiled(X), plain)
    assert (made.paths(), len(made.trace)) == (PATHS * 2, count)
    assert made.labels("parameters") == ["body.0.weight", "body.0.bias"]
    assert_array_equal(made.read("logits", "output"), plain.detach())
    assert_array_equal(made.read("inputs", "x#2"), X + 1)
    assert "torch.compile" in made.notes


@pytest.mark.parametrize("compile", [_wrapped, _in_a_function])
def test_the_model_stays_compiled_in_one_graph(record, compile):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    compiled = compile(Model(), backend=backend)
    with record() as made:
        for _ in range(3):
            compiled(X)
    assert (len(graphs), made.paths()) == (1, PATHS * 3)


def test_a_compiler_that_removes_copies_still_gives_the_result_its_gradient(record):
    def without_copies(graph, _inputs):
        """As inductor does, which takes too long to be run here."""
        for node in list(graph.graph.nodes):
            if node.target in (torch.ops.aten.clone.default, torch.ops.aten.detach.default):
                node.replace_all_uses_with(node.args[0])
        graph.recompile()
        return make_boxed_func(graph.forward)

    model = Model()
    with record() as made:
        backend = aot_autograd(fw_compiler=without_copies)
        _in_a_function(model, backend=backend)(X).sum().backward()
    assert_array_equal(made.read("gradients", "body.0.bias"), model.body[0].bias.grad)


def test_the_compiler_may_be_imported_after_recording_began(run_script):
    made = run_script(
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh())
        torch.compile(lambda x: model(x), backend="eager")(torch.ones(1))
        """
    )
    assert made.paths() == ["", "0", "1"]


def test_a_graph_break_and_a_log_keep_their_order(record):
    class Broken(Model):
        def forward(self, x):
            x = self.body(x)
            torch._dynamo.graph_break()
            tracediff.log("between", x)
            return self.body(x)

    with record() as made:
        torch.compile(nn.Sequential(Broken()), backend="eager")(X)
    layers = ["0.body", "0.body.0", "0.body.1"]
    assert made.paths() == ["", "0", *layers, *layers]
    assert made.entry("activations", "between").call == made.call("0").id


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_training_is_recorded_in_every_stage(record, whole_step):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    forward = model if whole_step else torch.compile(model, backend="aot_eager")

    def step():
        optimizer.zero_grad()
        forward(X).square().sum().backward()
        optimizer.step()

    step = torch.compile(step, backend="aot_eager") if whole_step else step
    with record() as made:
        step(), step()
    assert made.paths(0) == made.paths(1) == ["", "0", "1"]
    assert not made.read("parameters", "1.running_mean").any()
    for name in ("1.weight", "1.running_mean"):
        assert_array_equal(made.read("parameters", name, 1), made.read("updates", name))
    assert_array_equal(made.read("gradients", "1.weight", 1), model[1].weight.grad)
    assert_array_equal(made.read("updates", "1.weight", 1), model[1].weight.detach())
    assert made.steps("loss") == made.steps("optimizer") == [0, 1]


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.inner, self.is_reentrant = Model(), is_reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.is_reentrant).tanh()


_double = tracediff.kernel(lambda x: 2 * x, name="double")


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return _double(x)

    @staticmethod
    def backward(_, gradient):
        return _double(gradient)


class WithKernel(Model):
    def forward(self, x):
        return Doubling.apply(super().forward(x))


class Branching(Model):
    def forward(self, x):
        return torch.cond(x.sum() > 0, self.body[0], lambda x: -self.body[0](x), (x,))


def _trained(model, **options):
    model.zero_grad()
    result = (torch.compile(model, **options) if options else model)(X.clone().requires_grad_())
    result.square().sum().backward()
    return [result.tolist(), *(weight.grad.tolist() for weight in model.parameters())]


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    "build", [partial(Checkpointed, False), partial(Checkpointed, True), WithKernel]
)
def test_calls_in_a_checkpoint_or_an_autograd_function_are_recorded(record, build, fullgraph):
    model = build()
    plain = _trained(model, backend="aot_eager", fullgraph=fullgraph)
    with record() as eager:
        _trained(model)
    with record() as made:
        assert _trained(model, backend="aot_eager", fullgraph=fullgraph) == plain
    assert made.paths() == eager.paths()
    tracediff.assert_close(eager.path, made.path, strict=True)


def test_calls_in_a_branch_that_the_compiler_owns_are_passed_over_with_a_note(record):
    model = Branching()
    plain = _trained(model, backend="aot_eager")
    with record() as made:
        assert _trained(model, backend="aot_eager") == plain
    assert (made.paths(), "compiled cond" in made.notes) == ([""], True)
