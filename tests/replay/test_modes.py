import pytest
import torch
from torch import nn

import tracediff
from benchmarks.ports import decoders
from benchmarks.ports.port import Port
from benchmarks.ports.replaying import replayed
from tests.toys import after, net, run, statuses, tokens

pytestmark = pytest.mark.slow


def port(plant=None, dtype=torch.float32, given=None, **options):
    def build():
        model = net(**options).to(dtype)
        if plant:
            plant(model)
        return Port(model, torch.no_grad()(lambda: model(tokens() if given is None else given)))

    return build


@pytest.fixture
def reference(tmp_path):
    return run(tmp_path / "reference", net())


def blamed(reference, candidate):
    return [
        item["reference"]
        for item in tracediff.compare(reference, candidate).to_dict()["divergences"]
    ]


@pytest.mark.parametrize(
    "given", [tokens(seed=1), tokens(batch=1, length=3)], ids=["other", "smaller"]
)
@pytest.mark.parametrize("isolate", [False, True])
def test_the_model_gets_the_references_inputs(reference, tmp_path, given, isolate):
    path = replayed(reference, port(given=given), tmp_path / "t", isolate=isolate)
    assert tracediff.compare(reference, path).passed
    assert "the program's own tokens differed" in tracediff.open(path).notes[0]


@pytest.mark.parametrize(("position", "is_noted"), [(1234, True), (2999, False)])
def test_one_other_token_is_noted_unless_it_is_padding(tmp_path, position, is_noted):
    given, mask = tokens(batch=1, length=3000), (torch.arange(3000) < 2990)[None].long()
    reference, model = run(tmp_path / "a", net(depth=1), given, mask), net(depth=1)
    given[0, position] = (given[0, position] + 1) % 40
    path = replayed(reference, lambda: Port(model, lambda: model(given, mask)), tmp_path / "t")
    assert any("differed" in note for note in tracediff.open(path).notes) == is_noted


def test_weights(reference, tmp_path):
    unfed = replayed(reference, port(seed=1), tmp_path / "a")
    assert tracediff.compare(reference, unfed).verdict == "fail"
    assert tracediff.compare(
        reference, replayed(reference, port(seed=1), tmp_path / "b", weights=True)
    ).passed


def test_given_weights_are_not_rounded_before_an_upcast(reference, tmp_path):
    modes = {"weights": True, "upcast": True, "isolate": True}
    path = replayed(reference, port(dtype=torch.bfloat16, seed=1), tmp_path / "t", **modes)
    assert tracediff.compare(reference, path).passed


@pytest.mark.parametrize("variant", ["none", "tanh"])
def test_an_upcast_judges_the_models_own_code_in_float32_whatever_its_input(tmp_path, variant):
    def block(dtype, approximate):
        model, x = net().blocks[0].to(dtype), torch.randn(16, 32).to(dtype)
        model.function = lambda x: nn.functional.gelu(x, approximate=approximate)
        return Port(model, lambda: model(x))

    reference = block(torch.float32, "none").record(tmp_path / "a")
    modes = {"upcast": True, "isolate": True}
    path = replayed(reference, lambda: block(torch.bfloat16, variant), tmp_path / "b", **modes)
    assert tracediff.compare(reference, path).passed == (variant == "none")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_run_finds_every_faulty_module_and_no_other(reference, tmp_path, dtype):
    def plant(model):
        after(model.blocks[0].norm, torch.neg)
        model.blocks[1].function = torch.relu
        after(model.blocks[2].down, lambda y: 2 * y)

    assert blamed(reference, port(plant, dtype)().record(tmp_path / "free")) == ["blocks.0.norm"]
    path = replayed(reference, port(plant, dtype), tmp_path / "t", isolate=True)
    assert blamed(reference, path) == ["blocks.0.norm", "blocks.1", "blocks.2.down"]
    assert statuses(tracediff.compare(reference, path))["output"] == "pass"


def test_upcast_alone_keeps_the_script_in_float32(reference, tmp_path):
    results = []

    def build():
        model = net().bfloat16()
        return Port(model, lambda: results.append(model(tokens())))

    report = tracediff.compare(reference, replayed(reference, build, tmp_path / "t", upcast=True))
    assert report.passed
    assert report.to_dict()["sensitivity"]["largest"] <= 1e-3
    assert results[-1].dtype == torch.float32


def test_upcast_still_sees_a_wrong_weight(reference, tmp_path):
    faulty = port(lambda m: m.head.weight.data.mul_(1.1), torch.bfloat16)
    assert blamed(
        reference, replayed(reference, faulty, tmp_path / "t", isolate=True, upcast=True)
    ) == ["head.weight"]


@pytest.mark.parametrize(
    ("module", "plant"),
    [
        (
            "blocks.1.norm",
            lambda norm: setattr(
                norm,
                "forward",
                lambda x: nn.functional.layer_norm(x, (32,), norm.weight, norm.bias, 1e-6),
            ),
        ),
        ("blocks.1.up", lambda up: after(up, lambda y: y.clamp(-8, 8))),
        (None, None),
    ],
    ids=["eps", "clamp", "correct"],
)
def test_stress_shows_what_ordinary_inputs_hide(reference, tmp_path, module, plant):
    candidate = port(module and (lambda model: plant(model.get_submodule(module))), torch.bfloat16)
    assert tracediff.compare(
        reference, replayed(reference, candidate, tmp_path / "plain", isolate=True)
    ).passed
    sides = (
        replayed(reference, build, tmp_path / name, isolate=True, stress=True)
        for name, build in (("a", port()), ("b", candidate))
    )
    assert blamed(*sides) == ([module] if module else [])


def test_stress_leaves_buffers_alone(tmp_path):
    models = []

    def build():
        torch.manual_seed(0)
        models.append(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        return Port(models[-1], lambda: models[-1](torch.randn(8, 4)))

    reference = build().record(tmp_path / "reference")
    path = replayed(reference, build, tmp_path / "t", isolate=True, stress=True)
    assert sum(entry.role == "stress" for entry in tracediff.open(path)) == 6
    assert torch.equal(models[0][1].running_mean, models[-1][1].running_mean)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return decoders.random_checkpoint(tmp_path_factory.mktemp("llama"), "llama", layers=2)


def test_a_generation_gets_the_references_tokens_and_keeps_its_own_cache(tmp_path, checkpoint):
    given = decoders.random_tokens()
    reference = decoders.in_torch(checkpoint, given, chunks=(10, 1, 1, 1, 1)).record(
        tmp_path / "reference"
    )
    other = [row[:11] + row[:3] for row in given]

    def build():
        return decoders.in_mlx(checkpoint, other, chunks=(9, 1, 1, 1, 1, 1))

    assert "the tokens part at position 11" in str(
        tracediff.compare(reference, build().record(tmp_path / "free"))
    )
    for mode in ({}, {"isolate": True, "stress": True}):
        report = tracediff.compare(reference, replayed(reference, build, tmp_path / "t", **mode))
        assert report.passed, report
        assert "the tokens part" not in str(report)


def test_stress_across_frameworks_raises_no_alarm(tmp_path, checkpoint):
    given = decoders.random_tokens()
    reference = decoders.in_torch(checkpoint, given).record(tmp_path / "reference")
    builds = {
        "a": lambda: decoders.in_torch(checkpoint, given),
        "b": lambda: decoders.in_mlx(checkpoint, given),
    }
    sides = [
        replayed(reference, build, tmp_path / name, isolate=True, stress=True)
        for name, build in builds.items()
    ]
    report = tracediff.compare(*sides)
    assert report.passed, report
    assert "model.layers.1.self_attn:stress.large" in statuses(report)


def test_a_module_that_cannot_be_fed_is_listed(reference, tmp_path):
    def plant(model):
        model.blocks[1].function = nn.GELU()

    notes = tracediff.open(replayed(reference, port(plant), tmp_path / "t", isolate=True)).notes
    assert notes == [
        "isolated 14 of 15 calls",
        "not isolated: blocks.1.function: no call of the other side matches",
    ]


def test_a_replay_compared_with_something_else_hides_nothing(reference, tmp_path):
    path = replayed(
        reference, port(lambda m: after(m.blocks[0].up, torch.neg)), tmp_path / "t", isolate=True
    )
    shallow = run(tmp_path / "shallow", net(), depth=1)
    assert tracediff.compare(shallow, path).verdict == "inconclusive"


@pytest.mark.parametrize("factor", [1, 4])
def test_stress_on_experts_in_half_precision(tmp_path, factor):
    checkpoint = decoders.random_checkpoint(tmp_path / "mixtral", "mixtral", layers=1)

    def side(name, dtype, factor):
        def build():
            port = decoders.in_torch(checkpoint, decoders.random_tokens(), dtype)
            after(port.model.model.layers[0].mlp, lambda y: y * (factor if y.std() > 20 else 1))
            return port

        return replayed(reference, build, tmp_path / name, isolate=True, stress=True)

    reference = decoders.in_torch(checkpoint, decoders.random_tokens()).record(tmp_path / "free")
    traces = side("a", "float32", 1), side("b", "bfloat16", factor)
    assert "model.layers.0.mlp:stress.small" in statuses(tracediff.compare(*traces))
    assert blamed(*traces) == ["model.layers.0.mlp"] * (factor > 1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.01, "fail")])
def test_an_encoder_that_nests_its_padded_batch(tmp_path, factor, verdict):
    def encoder(dtype, factor):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        model = nn.TransformerEncoder(layer, 2).eval().to(dtype)
        after(model.layers[1].linear1, lambda output: output * factor)
        x, padding = torch.randn(2, 9, 32).to(dtype), torch.arange(9) >= torch.tensor([[9], [4]])
        return Port(model, torch.no_grad()(lambda: model(x, src_key_padding_mask=padding)))

    reference = encoder(torch.float32, 1.0).record(tmp_path / "a")
    path = replayed(
        reference,
        lambda: encoder(torch.bfloat16, factor),
        tmp_path / "b",
        isolate=True,
        upcast=True,
    )
    assert tracediff.compare(reference, path).verdict == verdict
