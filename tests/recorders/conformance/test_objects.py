"""Looking at a program's objects runs none of their code."""

import dataclasses
from collections import UserDict
from collections.abc import Mapping
from types import MappingProxyType

import pytest

from tests.recorders.conformance.models import X

pytestmark = pytest.mark.slow

RAN = []


class Watchful:
    def __getattribute__(self, name):
        RAN.append(f"{type(self).__name__}.{name}")
        return super().__getattribute__(name)


@dataclasses.dataclass(eq=False)
class Config(Watchful):
    head_dim: int = 8


class Lazy(Watchful, Mapping):
    __hash__ = object.__hash__

    def __getitem__(self, key):
        RAN.append("getitem")
        raise KeyError(key)

    def __iter__(self):
        RAN.append("iter")
        return iter("k")

    def __len__(self):
        return 1


class Loader(list):
    def __iter__(self):
        RAN.append("iter")
        return super().__iter__()


@pytest.mark.parametrize("make", [Watchful, Config, Lazy, Loader])
def test_an_argument_a_result_and_a_variable_are_not_asked(library, record, make):
    model, thing = library.module(lambda _, x, extra=None: (x + x, extra)), make()

    def program(config):
        x = library.tensor(X)
        return library.call(model, x + x, extra=config)

    RAN.clear()
    program(thing)
    plain = list(RAN)
    RAN.clear()
    with record() as made:
        program(thing)
    assert plain == RAN
    assert made.trace.complete
    assert made.labels("logits")[0] == "output.0"


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


class Attributes(Mapping):
    def __init__(self, x):
        self.x = x

    __getitem__ = __iter__ = __len__ = None


@pytest.mark.parametrize(
    "box", [Slotted, Attributes, lambda x: UserDict(x=x), lambda x: MappingProxyType({"x": x})]
)
def test_what_they_store_is_still_found(library, record, box):
    with record() as made:
        library.call(library.module(lambda _, x: box(x + x)), library.tensor(X))
    assert (made.read("logits", "x") == X + X).all()
