"""Programs that a recording once ended or changed, each of which must run as it does alone."""

import pytest
import torch
from torch import nn

from tests.toys import net, tokens


class Growing(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("scratch", torch.zeros(1, dtype=dtype))

    def forward(self, x):
        return torch.mul(x, 2, out=self.scratch.resize_(x.shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_buffer_and_an_input_may_grow(record, dtype):
    model, x = Growing(dtype), torch.ones(2, dtype=dtype)
    with record() as made:
        for size in (2, 50, 9000):
            assert model(x.resize_(size).fill_(1)).sum() == torch.tensor(2 * size, dtype=dtype)
    assert [entry.shape for entry in made.entries("logits")] == [(2,), (50,), (9000,)]


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training(record):
    def trained():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        model = torch.ao.quantization.prepare_qat(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.randn(5, 2, 4, 4)).square().mean().backward()
            optimizer.step()
        return model[3].weight

    with record() as made:
        recorded = trained()
    assert torch.equal(recorded, trained())
    assert made.steps("updates") == [0, 1]


@pytest.mark.filterwarnings("ignore")
def test_an_exported_model_is_the_same(record):
    def graph():
        return str(torch.export.export(net(depth=1), (tokens(),)).graph)

    with record() as made:
        net(depth=1)(tokens())
        recorded = graph()
    assert recorded == graph()
    assert made.trace.complete
