"""Which line gets the blame, and what is said of it."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import tracediff
from tests.judge.loops import batch, classifier
from tests.operations.attention import PORTS, here, hidden, line_of, recorded
from tracediff.cli import main
from tracediff.golden.archive import write_archive
from tracediff.trace.operations import Graph

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("lines") / "reference")


def numbers(lines):
    return [line.line for line in lines]


@pytest.mark.parametrize("port", PORTS)
def test_a_correct_port_passes_and_computes_what_it_does_alone(reference, tmp_path, port):
    with tracediff.record(tmp_path):
        result = np.array(PORTS[port]("", hidden()).tolist())
    alone = np.array(PORTS[port]("", hidden()).tolist())
    np.testing.assert_allclose(result, alone, atol=1e-5 * (port == "jax jit"), rtol=0)
    assert tracediff.compare(reference, tmp_path).passed


@pytest.mark.parametrize("port", PORTS)
@pytest.mark.parametrize("fault", ["scale", "heads"])
def test_the_faulty_line_comes_first_on_both_sides(reference, tmp_path, port, fault):
    lines = tracediff.compare(reference, recorded(tmp_path, port, fault)).first_divergence.lines
    assert lines.candidate[0].line == line_of(f"{port.split()[0]} {fault}")
    assert line_of(f"torch {fault}") in numbers(lines.reference[: 1 if fault == "scale" else 3])


@pytest.mark.parametrize("port", PORTS)
def test_omitted_code_is_shown_on_the_references_side(reference, tmp_path, port):
    first = tracediff.compare(reference, recorded(tmp_path, port, "cap")).first_divergence
    assert first.lines.reference[0].line == line_of("torch cap")
    assert (first.kind, first.cause) == ("operation", "the candidate lacks tanh")


def test_a_wrong_number_is_named_with_the_line_that_set_it(reference, tmp_path):
    report = tracediff.compare(reference, recorded(tmp_path, "mlx", "scale"))
    first = report.first_divergence
    assert (first.kind, first.cause) == ("argument", "mul is given 0.25, not 0.35")
    assert numbers(first.lines.candidate[:2]) == [line_of("mlx scale"), line_of("mlx setting")]
    place = f"attention.py:{line_of('mlx scale')}"
    assert f"candidate {place}  scores = mx.matmul(q, k.swapaxes(-1, -2)) * self" in str(report)
    assert report.to_dict()["first_divergence"]["lines"]["candidate"][0]["file"].endswith(".py")


def test_large_values_are_matched_by_their_samples(tmp_path):
    traces = recorded(tmp_path / "a", length=300), recorded(tmp_path / "b", "mlx", "scale", 300)
    assert tracediff.compare(*traces).first_divergence.cause == "mul is given 0.25, not 0.35"
    assert (
        max(x.sample.size for x in Graph(tracediff.open(traces[0])) if x.sample is not None) <= 8192
    )


def test_without_lines_the_module_is_blamed(reference, tmp_path):
    candidate = recorded(tmp_path, "mlx", "scale", no_lines=True)
    first = tracediff.compare(reference, candidate).first_divergence
    assert (first.candidate, first.lines.candidate) == ("InMlx", [])
    assert not tracediff.open(candidate).operation_blocks


@pytest.mark.parametrize("anonymous", [False, True])
def test_an_archive_keeps_the_lines_and_an_anonymous_one_not_their_text(
    reference, tmp_path, anonymous
):
    candidate = recorded(tmp_path / "b", "mlx", "scale")
    write_archive(str(candidate), str(tmp_path / "b.zip"), anonymous=anonymous)
    line = tracediff.compare(reference, tmp_path / "b.zip").first_divergence.lines.candidate[0]
    assert line.line == line_of("mlx scale")
    assert ((line.file, line.text) == ("attention.py", "")) is anonymous


@pytest.mark.usefixtures("unpacked")
def test_damaged_operations_never_pass(reference, tmp_path):
    [chunk] = recorded(tmp_path).glob("*-operations/c.0")
    chunk.write_bytes(chunk.read_bytes()[::-1])
    with pytest.raises(tracediff.TracediffError, match="operations"):
        tracediff.compare(reference, tmp_path)


def test_a_wrong_input_gets_the_line_that_made_it(tmp_path):
    for name, mean in (("a", 0.45), ("b", 0.5)):
        with tracediff.record(tmp_path / name):
            scaled = batch(0)[0] / 255
            centred, line = scaled - mean, here()
            classifier()(centred / 0.27)
    first = tracediff.compare(tmp_path / "a", tmp_path / "b").first_divergence
    assert (first.stage, first.lines.candidate[0].line) == ("inputs", line)


def test_a_wrong_weight_gets_the_line_that_made_it(tmp_path):
    stored = torch.randn(16, 16)
    for name in "ab":
        with tracediff.record(tmp_path / name):
            model = nn.Linear(16, 16, bias=False)
            weight, line = stored.T if name == "b" else stored, here()
            model.load_state_dict({"weight": weight})
            model(batch(0)[0])
    lines = tracediff.compare(tmp_path / "a", tmp_path / "b").first_divergence.lines
    assert line in numbers(lines.candidate[:2])


@pytest.mark.parametrize("fault", ["loss", "gradient", "update"])
def test_a_fault_in_training_gets_its_line(tmp_path, fault):
    class Model(nn.Sequential):
        def forward(self, x):
            x = self[1](self[0](x))
            x, lines["gradient"] = x.detach() if wrong == "gradient" else x, here()
            return self[2](x)

    lines, (x, y) = {}, batch(0)
    for wrong in ("nothing", fault):
        model = Model(*classifier())
        optimizer = torch.optim.SGD(model.parameters(), 0.2 if wrong == "update" else 0.1)
        with tracediff.record(tmp_path / wrong):
            losses = nn.functional.cross_entropy(model(x), y, reduction="none")
            loss, lines["loss"] = losses.sum() if wrong == "loss" else losses.mean(), here()
            loss.backward()
            _, lines["update"] = optimizer.step(), here()
    first = tracediff.compare(tmp_path / "nothing", tmp_path / fault).first_divergence
    assert first.lines.candidate[0].line == lines[fault]


def test_no_string_or_comment_of_the_source_is_kept(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "token = 'hunter1'; x = torch.ones(2) * len(f'hunter2 {token}'); key = b'hunter3'\n"
        "if (x := x * len('é hunter4')).any(): y = torch.nn.Tanh()(x); z = 'hunter5'\n"
        "match (x := x * 2):\n    case 'hunter8': print('hunter9')\n"
        "@(lambda f: len('hunter10') and f)\n"
        "def f(y=(x := x * len('hunter11'))): return 'hunter12'\n"
        "y = torch.nn.Tanh()(  # hunter6\n    x * len('''\n hunter7 # ''') * len(token),\n)\n",
        encoding="utf-8",
    )
    trace = tmp_path / "trace"
    assert CliRunner().invoke(main, ["record", "-o", str(trace), str(script)]).exit_code == 0
    lines = tracediff.open(trace).lines.values()
    assert 'y = torch.nn.Tanh()(x * len("...") * len(token))' in {line.text for line in lines}
    assert {line.file for line in lines} == {str(script)}
    assert not any(b"hunter" in file.read_bytes() for file in trace.rglob("*") if file.is_file())
    assert "click" not in json.dumps([c.source for c in tracediff.open(trace).calls.values()])


def test_later_steps_keep_few_operations(tmp_path):
    def count(steps):
        model = classifier()
        with tracediff.record(tmp_path / str(steps)):
            for step in range(steps):
                model(sum(batch(step)[0] for _ in range(100)))
                tracediff.step()
        return len(list(Graph(tracediff.open(tmp_path / str(steps)))))

    assert count(14) - count(4) <= 10 * 20


def test_fused_attention_and_the_programs_own_modes_are_left_as_they_are(tmp_path):
    torch.manual_seed(0)
    layer, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.tensor(hidden())
    with torch.no_grad():
        alone = layer(x, x, x)[0]
        with tracediff.record(tmp_path):
            with torch.device("meta"):
                assert layer(x, x, x)[0].shape == alone.shape
                assert torch.ones(1).is_meta
            assert torch.equal(layer(x, x, x)[0], alone)
            torch.utils.swap_tensors(x + 1, x + 2)
    assert not torch.overrides.has_torch_function((x,))
