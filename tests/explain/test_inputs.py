"""Why two models were given different inputs."""

import pytest
import torch
from torch import nn

import tracediff

IMAGE = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
TOKENS = torch.tensor([[1, 7, 8, 9, 2], [1, 5, 2, 0, 0]])


def blamed(folder, model, program):
    for name, is_wrong in (("a", False), ("b", True)):
        with tracediff.record(folder / name), torch.no_grad():
            program(model, is_wrong)
    return tracediff.compare(folder / "a", folder / "b").first_divergence


@pytest.mark.parametrize(
    ("wrong", "cause", "evidence"),
    [
        (IMAGE.flip(1), "order of the channels", "2, 1, 0"),
        (IMAGE * 2 - 1, "normalisation", "times (2, 2, 2), plus (-1, -1, -1)"),
        (IMAGE.flip(2), "different inputs", "unequal"),
    ],
)
def test_an_image(tmp_path, wrong, cause, evidence):
    blame = blamed(
        tmp_path, nn.Conv2d(3, 4, 3), lambda f, is_wrong: f(wrong if is_wrong else IMAGE)
    )
    assert cause in blame.cause
    assert evidence in blame.evidence


def test_special_tokens(tmp_path):
    bare = torch.tensor([[7, 8, 9], [5, 0, 0]])
    blame = blamed(
        tmp_path, nn.Embedding(10, 4), lambda f, is_wrong: f(bare if is_wrong else TOKENS)
    )
    assert blame.evidence == "only the reference has 1 at the start and 2 at the end"


def test_a_scheduler(tmp_path):
    def sample(model, is_wrong):
        x = IMAGE
        for _ in range(3):
            x = x - (0.2 if is_wrong else 0.1) * model(x)

    blame = blamed(tmp_path, nn.Conv2d(3, 3, 1), sample)
    assert "between two calls" in blame.cause
    assert blame.evidence == "mul is given 0.2, not 0.1"
