"""Every way to run a session is recorded, and gives what it would have given."""

import threading
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

import tracediff
from tests.runtimes.exports import export, feeds, rulings, run_file, start
from tests.toys import net, run, tokens
from tracediff.cli import main
from tracediff.trace.operations import Graph

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx")


@pytest.fixture(scope="module")
def file(folder):
    return export(folder / "net.onnx", net(), tokens(), input_names=["tokens"])


@pytest.fixture(scope="module")
def reference(folder):
    return run(folder / "reference", net())


def plainly(session, given):
    return session.run(None, {"tokens": given})[0]


def by_keyword(session, given):
    return session.run(input_feed={"tokens": given}, output_names=None)[0]


def with_ort_values(session, given):
    wrapped = ort.OrtValue.ortvalue_from_numpy(given)
    return session.run_with_ort_values(None, {"tokens": wrapped})[0].numpy()


def asynchronously(session, given):
    results, done = [], threading.Event()

    def receive(outputs, _, __):
        results.extend(outputs)
        done.set()

    session.run_async(None, {"tokens": given}, receive, None)
    assert done.wait(60)
    return results[0]


def bound(bind):
    def run_bound(session, given):
        binding = session.io_binding()
        bind(binding, given)
        binding.bind_output(session.get_outputs()[0].name)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run_bound


def between_buffers(session, given):
    """As optimum does, and with the input written only after it is bound."""
    binding, source, result = session.io_binding(), 0 * given, np.empty((2, 10, 40), np.float32)
    binding.bind_input("tokens", "cpu", 0, np.int64, given.shape, source.ctypes.data)
    name = session.get_outputs()[0].name
    binding.bind_output(name, "cpu", 0, TensorProto.FLOAT, result.shape, result.ctypes.data)
    source[...] = given
    session.run_with_iobinding(binding)
    return result


WAYS = {
    "run": plainly,
    "keywords": by_keyword,
    "ort-values": with_ort_values,
    "async": asynchronously,
    "bound-array": bound(lambda b, x: b.bind_cpu_input("tokens", x)),
    "bound-value": bound(
        lambda b, x: b.bind_ortvalue_input("tokens", ort.OrtValue.ortvalue_from_numpy(x))
    ),
    "bound-buffers": between_buffers,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_each_way_to_run_is_recorded_and_changes_nothing(tmp_path, file, reference, way):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    expected = way(ort.InferenceSession(file, options), tokens().numpy())
    with tracediff.record(tmp_path / "t"):
        result = way(ort.InferenceSession(file, options), tokens().numpy())
    trace = tracediff.open(tmp_path / "t")
    *_, output = (entry for entry in trace if entry.role == "output")
    assert result.tobytes() == expected.tobytes() == output.read().tobytes()
    assert not trace.notes
    assert tracediff.compare(reference, trace).passed
    assert "blocks.2.down:output" in rulings(reference, trace)


def test_the_hooks_are_removed(tmp_path, file):
    before = [dict(vars(kind)) for kind in (ort.InferenceSession, ort.IOBinding)]
    run_file(tmp_path / "t", file, tokens())
    assert [dict(vars(kind)) for kind in (ort.InferenceSession, ort.IOBinding)] == before


def test_the_programs_own_error_reaches_it(tmp_path, file):
    with tracediff.record(tmp_path / "t"):
        session = start(file)
        with pytest.raises(ValueError, match="tokens"):
            session.run(None, {})
        plainly(session, tokens().numpy())
    assert tracediff.open(tmp_path / "t").complete


def test_a_session_from_before_the_recording_and_one_whose_file_is_gone(tmp_path, file, reference):
    early = start(file.read_bytes())
    with tracediff.record(tmp_path / "early"):
        plainly(early, tokens().numpy())
    with tracediff.record(tmp_path / "gone"):
        (copy := tmp_path / "copy.onnx").write_bytes(file.read_bytes())
        session = start(copy)
        copy.unlink()
        plainly(session, tokens().numpy())
    for name in ("early", "gone"):
        assert rulings(reference, tmp_path / name)["blocks.1:output"].status.agrees


def test_the_programs_optimised_file_and_options_are_left_alone(tmp_path, file):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(own := tmp_path / "own.onnx")
    with tracediff.record(tmp_path / "t"):
        session = ort.InferenceSession(file, options)
        written = own.stat().st_mtime_ns
        plainly(session, tokens().numpy())
    assert own.stat().st_mtime_ns == written
    assert session.get_session_options().optimized_model_filepath == str(own)


def test_the_operations_are_the_fused_ones_that_ran(tmp_path):
    file = export(tmp_path / "net.onnx", net(1), tokens(), opset_version=14)
    assert "LayerNormalization" not in {node.op_type for node in onnx.load(file).graph.node}
    trace = tracediff.open(run_file(tmp_path / "t", file, tokens()))
    normed = next(entry for entry in trace if entry.name == "blocks.0.norm:output")
    maker = Graph(trace).maker(normed)
    assert (maker.name, maker.scalars["epsilon"]) == ("layer_norm", 1e-5)


def test_values_come_from_the_convolutions_that_ran_in_another_layout(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Conv2d(a, b, 3) for a, b in ((3, 20), (20, 20), (20, 4)))
    )
    image = torch.randn(1, 3, 12, 12)
    file = export(tmp_path / "conv.onnx", model, image)
    trace = tracediff.open(run_file(tmp_path / "t", file, image))
    maker = Graph(trace).maker(next(entry for entry in trace if entry.name == "1:output"))
    assert "nchwc" in maker.lines[0].text
    assert tracediff.compare(run(tmp_path / "reference", model, image), trace).passed


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_in_the_same_script_is_no_run(tmp_path, reference, dynamo):
    with tracediff.record(tmp_path / "t"):
        session = start(export(tmp_path / "net.onnx", net(), tokens(), dynamo=dynamo))
        session.run(None, feeds(session, tokens()))
    trace = tracediff.open(tmp_path / "t")
    assert {call.root for call in trace.calls.values()} == {"net.onnx"}
    assert tracediff.compare(reference, trace).passed


@pytest.mark.parametrize("is_right", [True, False])
def test_a_script_that_also_runs_the_original_is_judged_by_its_file_too(
    tmp_path, reference, is_right
):
    exported = net()
    if not is_right:
        exported.blocks[1].function = torch.nn.functional.silu
    file = export(tmp_path / "net.onnx", exported, tokens())
    with tracediff.record(tmp_path / "t"), torch.no_grad():
        net()(tokens())
        session = start(file)
        session.run(None, feeds(session, tokens()))
    assert tracediff.compare(reference, tmp_path / "t").passed == is_right


def test_weights_beside_the_file(tmp_path, file, reference):
    path = tmp_path / "net.onnx"
    onnx.save(onnx.load(file), path, save_as_external_data=True, size_threshold=0)
    trace = run_file(tmp_path / "t", path, tokens())
    assert not tracediff.open(trace).notes
    assert rulings(reference, trace)["blocks.0.up.weight"].status.agrees


def built(nodes, inputs, outputs, weights=(), element=TensorProto.FLOAT, **more):
    ends = (
        [helper.make_tensor_value_info(x, element, None) for x in end] for end in (inputs, outputs)
    )
    constants = [numpy_helper.from_array(value, name) for name, value in dict(weights).items()]
    graph = helper.make_graph(nodes, "g", *ends, constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **more).SerializeToString()


def outputs_of(trace):
    return {e.name: e.read() for e in tracediff.open(trace) if e.role == "output"}


def test_bfloat16_values(tmp_path):
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], "narrow", to=TensorProto.BFLOAT16),
        helper.make_node("Cast", ["narrow"], ["y"], "wide", to=TensorProto.FLOAT),
    ]
    x = torch.linspace(0, 1, 7)
    found = outputs_of(run_file(tmp_path / "t", built(nodes, "x", "y"), x))
    assert found["narrow:output"].tobytes() == x.numpy().astype(ml_dtypes.bfloat16).tobytes()


def test_local_functions(tmp_path):
    body = [
        helper.make_node("Exp", ["a"], ["b"], "exp"),
        helper.make_node("Neg", ["b"], ["c"], "neg"),
    ]
    function = helper.make_function("own", "F", ["a"], ["c"], body, [helper.make_opsetid("", 21)])
    model = built(
        [helper.make_node("F", ["x"], ["y"], domain="own")], "x", "y", functions=[function]
    )
    found = outputs_of(run_file(tmp_path / "t", model, torch.zeros(4)))
    assert sorted(value[0] for value in found.values()) == [-1, -1, 1]


def test_random_nodes_leave_the_programs_outputs_and_a_note(tmp_path):
    nodes = [
        helper.make_node("RandomNormalLike", ["x"], ["noise"]),
        helper.make_node("Add", ["x", "noise"], ["y"]),
    ]
    session = start(built(nodes, "x", "y"))
    session.run(None, {"x": np.zeros(8, np.float32)})
    with tracediff.record(tmp_path / "t"):
        results = [session.run(None, {"x": np.zeros(8, np.float32)})[0] for _ in range(2)]
    trace = tracediff.open(tmp_path / "t")
    recorded = [entry.read() for entry in trace if entry.name == "y"]
    assert np.array_equal(recorded, results)
    assert "y came out differently" in trace.notes[0] and "random" in trace.notes[0]


def test_a_file_in_the_runtimes_own_format_keeps_its_inputs_and_outputs(tmp_path, file, reference):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(tmp_path / "net.ort")
    ort.InferenceSession(file, options)
    trace = tracediff.open(run_file(tmp_path / "t", tmp_path / "net.ort", tokens()))
    assert len(trace) == 2 and "only the inputs and outputs" in trace.notes[0]
    assert tracediff.compare(reference, trace).passed


class Branching(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.step = (torch.nn.Linear(16, 16) for _ in range(3))
        self.factor = factor

    def forward(self, x):
        x = self.a(x) if x.sum() > 0 else self.b(x * self.factor)
        for _ in range(x.shape[0]):
            x = self.step(x).tanh()
        return x


@pytest.mark.parametrize(("sign", "layer"), [(1, "a"), (-1, "b")])
def test_the_branch_that_is_taken_and_each_turn_of_a_loop(tmp_path, sign, layer):
    x = sign * torch.rand(3, 16, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore"):
        scripts = [torch.jit.script(Branching(factor)) for factor in (1.0, 1.1)]
    shapes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    files = [
        export(tmp_path / f"{n}.onnx", script, x, **shapes) for n, script in enumerate(scripts)
    ]
    assert {"If", "Loop"} <= {node.op_type for node in onnx.load(files[0]).graph.node}
    right, wrong = (run_file(tmp_path / file.stem, file, x) for file in files)
    reference = run(tmp_path / "reference", Branching(), x)
    assert tracediff.compare(reference, right).passed
    assert {f"{layer}:output", "step:output#3"} <= rulings(reference, right).keys()
    assert tracediff.compare(reference, wrong).passed == (layer == "a")


def test_a_replay_is_refused_with_the_way_out(tmp_path, file, reference, capfd):
    (script := tmp_path / "run.py").write_text(
        "import onnxruntime\n"
        f"onnxruntime.InferenceSession({str(file)!r}).run(None, {{'tokens': {tokens().tolist()}}})"
    )
    words = ["replay", str(reference), "--isolate", "-o", str(tmp_path / "t"), str(script)]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 2 and "replay the other side" in capfd.readouterr().err
