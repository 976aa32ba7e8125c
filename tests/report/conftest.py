import numpy as np
import pytest
import torch

import tracediff
from tests.report.dumps import HOSTILE, VALUES
from tests.toys import after, logged, net, run, tokens


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A reference, a correct port, and one that is wrong from position 4 on in one module."""
    folder, broken = tmp_path_factory.mktemp("models"), net()
    after(broken.blocks[1].down, lambda y: y * (1 + (torch.arange(10) >= 4))[:, None])
    ports = {"reference": net(), "correct": net().bfloat16(), "faulty": broken}
    return [str(run(folder / name, model)) for name, model in ports.items()]


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    """Twelve steps on each side, at different learning rates."""
    folder = tmp_path_factory.mktemp("training")
    for rate in (0.01, 0.02):
        model = net(depth=1)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate)
        with tracediff.record(folder / str(rate)):
            for _ in range(12):
                optimizer.zero_grad()
                model(tokens()).square().mean().backward()
                optimizer.step()
    return str(folder / "0.01"), str(folder / "0.02")


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """Markup in a tensor's name, a one-sided tensor's, a trace's path and its environment."""
    folder = tmp_path_factory.mktemp("hostile")
    with pytest.MonkeyPatch.context() as patch:
        reference = logged(folder / "a", **{HOSTILE: VALUES, f"lone{HOSTILE}": VALUES})
        patch.setenv("XLA_FLAGS", HOSTILE)
        candidate = logged(folder / "<img src=x>|`b", **{HOSTILE: 2 * VALUES})
    return str(reference), str(candidate)


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """Tensors of which it is hard to draw a picture."""
    folder = tmp_path_factory.mktemp("awkward")
    pairs = {
        "scalar": (1.0, 2.0),
        "empty": (np.zeros((0, 3)), np.zeros((0, 3))),
        "shape": (np.ones(2), np.ones(3)),
        "zeros": (np.zeros(4), np.zeros(4)),
        "nan": (np.ones(4), np.full(4, np.nan)),
        "both_nan": (np.full(4, np.nan), np.full(4, np.nan)),
        "infinite": (np.array([-np.inf, 1]), np.array([-np.inf, np.inf])),
        "huge": (np.array([1.7e308, -1.7e308]), np.array([-1.7e308, 1.7e308])),
        "tiny": (np.array([5e-324, 0]), np.array([0, 5e-324])),
        "integers": (np.array([2**62, 0]), np.array([2**62 + 1, 0])),
        "flags": (np.array([True, False]), np.array([True, True])),
        "complex": (np.array([1j, 2]), np.array([-1j, 2])),
        "five_axes": (np.ones((2, 3, 4, 5, 6)), np.arange(720.0).reshape(2, 3, 4, 5, 6)),
    }
    sides = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    return [str(logged(folder / str(n), **tensors)) for n, tensors in enumerate(sides)]
