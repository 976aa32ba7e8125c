"""What every recorder captures of a forward pass."""

import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tracediff
from tests.recorders.conformance.models import FIRST, SECOND, X, linear, two_layers

pytestmark = pytest.mark.slow


def test_a_forward_pass_is_recorded_with_its_data_flow(library, record):
    model = two_layers(library, eps=0.5)
    with record() as made:
        library.call(model, library.tensor(X))
    assert made.trace.complete
    assert made.paths() == ["", "first", "second"]
    assert made.call("second").parent == made.call("").id
    assert (made.call("").type, made.call("").settings["eps"]) == ("Model", 0.5)
    assert "models.py:" in made.call("first").source
    assert sorted(made.labels("parameters")) == ["first.weight", "second.weight"]
    assert_array_equal(made.read("parameters", "second.weight"), SECOND)
    assert_array_equal(made.read("inputs", "x"), X)
    assert_array_equal(made.read("activations", "first:output"), X @ FIRST)
    assert_array_equal(made.read("logits", "output"), X @ FIRST @ SECOND)
    producer = made.entry("activations", "first:output")
    assert made.entry("activations", "second:input").origin == producer.id
    assert not made.entries(after_draw=True)


def test_results_are_the_same_with_recording_on_and_off(library, record):
    x = library.tensor(np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32))
    model = two_layers(library, lambda self, x: self.second(self.first(x) / 3) * x)
    plain = library.numpy(library.call(model, x))
    with record() as made:
        recorded = library.numpy(library.call(model, x))
    assert recorded.tobytes() == plain.tobytes() == made.read("logits", "output").tobytes()


def test_a_tensor_is_kept_as_it_was_before_a_change_in_place(library, record):
    def twice(self, x):
        x *= 2
        return x

    def forward(self, x):
        return self.twice(self.first(x))

    with record() as made:
        model = two_layers(library, forward, twice=library.module(twice))
        library.call(model, library.tensor(X))
    assert_array_equal(made.read("activations", "first:output"), X @ FIRST)
    assert_array_equal(made.read("activations", "twice:input"), X @ FIRST)
    assert_array_equal(made.read("activations", "twice:output"), 2 * X @ FIRST)


def test_the_calls_of_a_reused_module_are_numbered(library, record):
    model = two_layers(library, lambda self, x: self.first(self.first(x)))
    with record() as made:
        library.call(model, library.tensor(X))
    assert made.paths() == ["", "first", "first"]
    assert_array_equal(made.read("activations", "first:output#2"), X @ FIRST @ FIRST)
    assert made.labels("parameters").count("first.weight") == 1


def test_a_module_shared_by_two_parents_is_recorded_in_each(library, record):
    shared = linear(library, FIRST)
    parents = {n: library.module(lambda self, x: self.inner(x), inner=shared) for n in "ab"}
    model = library.module(lambda self, x: self.b(self.a(x)), **parents)
    with record() as made:
        library.call(model, library.tensor(X))
    _, a, in_a, b, in_b = made.trace.calls.values()
    assert (a.path, in_a.parent, b.path, in_b.parent) == ("a", a.id, "b", b.id)
    assert in_a.path == "a.inner"
    assert in_b.path in ("b.inner", "a.inner")
    (output,) = made.entries(call=in_b.id, role="output")
    assert_array_equal(output.read(), X @ FIRST @ FIRST)


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclass
class Result:
    hidden: Any
    label: str = "not a tensor"


def test_tensors_in_nested_outputs_are_named_by_their_place(library, record):
    def nest(self, x):
        return x, {"list": [None, x + 1], "pair": Pair(x + 2, 7)}, Result(x + 3)

    model = library.module(lambda self, x: {"all": self.nest(x)}, nest=library.module(nest))
    with record() as made:
        library.call(model, library.tensor(X))
    for added, slot in enumerate(["0", "1.list.1", "1.pair.left", "2.hidden"]):
        assert_array_equal(made.read("activations", f"nest:output.{slot}"), X + added)
        assert_array_equal(made.read("logits", f"all.{slot}"), X + added)


def test_arguments_are_named_alike_however_they_are_passed(library, record):
    def shift(self, x, bias, *, extras, scale=1):
        return x * scale + bias + extras["more"][0]

    def forward(self, x, bias=None):
        return self.shift(extras={"more": [x + 2]}, bias=bias, x=x, scale=3)

    model = library.module(forward, shift=library.module(shift))
    with record() as made:
        library.call(model, bias=library.tensor(X + 1), x=library.tensor(X))
    assert made.labels("inputs") == ["x", "bias"]
    assert made.call("shift").settings["argument.scale"] == 3
    for added, name in enumerate(["input", "input.bias", "input.extras.more.0"]):
        assert_array_equal(made.read("activations", f"shift:{name}"), X + added)


def test_every_type_is_kept_bit_for_bit(library, record):
    arrays = {}
    for name in library.dtypes:
        values = np.array([[1, 0, 2], [3, 1, 1]]) / (1.5 if "float" in name else 1)
        arrays[name] = values.astype(getattr(ml_dtypes, name, name))
    model = library.module(lambda self, x: {name: tensor.T for name, tensor in x.items()})
    with record() as made:
        library.call(model, {name: library.tensor(array) for name, array in arrays.items()})
    for name, array in arrays.items():
        entry = made.entry("logits", name)
        assert (entry.dtype, entry.read().tobytes()) == (name, array.T.tobytes())


def test_scalars_empty_tensors_and_nan_are_kept(library, record):
    arrays = [np.array(2, np.float32), np.zeros((0, 3), np.float32), np.float32([np.nan, -np.inf])]
    with record() as made:
        library.call(library.module(lambda self, x: x), [library.tensor(a) for a in arrays])
    for position, array in enumerate(arrays):
        assert_array_equal(made.read("logits", f"output.{position}"), array, strict=True)


def test_a_logged_tensor_belongs_to_the_running_call(library, record):
    def forward(self, x):
        tracediff.log("probe", x + 1)
        return x

    with record() as made:
        library.call(library.module(forward), library.tensor(X))
    assert made.entry("activations", "probe").call == made.call("").id
    assert_array_equal(made.read("activations", "probe"), X + 1)


def test_filters_narrow_the_recording(library, record):
    with record(exclude=["sec*"]) as made:
        library.call(two_layers(library), library.tensor(X))
    assert made.labels() == ["first.weight", "x", "first:input", "first:output", "output"]


def _fail(self, x):
    raise ZeroDivisionError("in the model")


def test_an_exception_leaves_an_incomplete_trace_of_what_came_before(library, record):
    model = two_layers(library, lambda s, x: s.fail(s.first(x)), fail=library.module(_fail))
    with pytest.raises(ZeroDivisionError, match="in the model"), record() as made:
        library.call(model, library.tensor(X))
    assert not made.trace.complete
    assert "ZeroDivisionError" in made.trace.ending
    assert_array_equal(made.read("activations", "first:output"), X @ FIRST)


def test_recording_goes_on_after_an_exception_that_the_model_catches(library, record):
    def forward(self, x):
        try:
            return self.fail(x)
        except ZeroDivisionError:
            return self.first(x)

    with record() as made:
        library.call(two_layers(library, forward, fail=library.module(_fail)), library.tensor(X))
    assert made.trace.complete
    assert made.call("first").parent == made.call("").id
    assert made.labels("logits") == ["output"]


def test_nothing_stays_hooked(library, record):
    model, x = two_layers(library), library.tensor(X)
    library.call(model, x)
    before, finders = _functions(library, type(model)), list(sys.meta_path)
    with record(activation_grads=True, no_dropout=True) as made:
        library.call(model, x)
    count = len(made.trace)
    library.call(model, x)
    after = _functions(library, type(model))
    assert [key for key in before if after.get(key) is not before[key]] == []
    assert [key for key in after if key[-1] == "__call__" and key not in before] == []
    assert (sys.meta_path, sys.getprofile(), len(made.trace)) == (finders, None, count)


def _functions(library, *classes):
    """Every function, method and property of the library, by where it is kept."""
    modules = [m for name, m in sys.modules.items() if name.split(".")[0] in library.packages]
    members = (value for module in modules for value in vars(module).values())
    owners = [*modules, *classes, *(m for m in members if issubclass(type(m), type))]
    return {
        (id(owner), name): value
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value) or hasattr(type(value), "__get__")
    }
