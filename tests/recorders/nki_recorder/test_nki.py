"""These run on the real NKI where it imports, and otherwise on the double in `double/`."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import tracediff

pytestmark = pytest.mark.slow

DOUBLE = Path(__file__).parent / "double"
A, B = np.random.default_rng(0).standard_normal((2, 128, 64), np.float32)


@pytest.fixture(scope="module")
def nki():
    try:
        yield importlib.import_module("nki")  # The placeholder of this name raises.
    except ImportError:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(DOUBLE)
            patch.setenv("PYTHONPATH", str(DOUBLE), prepend=os.pathsep)
            yield importlib.import_module("nki")
        for name in [name for name in sys.modules if name.startswith(("nki", "torch_neuronx"))]:
            del sys.modules[name]


@pytest.fixture
def kernels(nki):
    return importlib.import_module("tests.recorders.nki_recorder.kernels")


@pytest.fixture
def device(nki):
    if "double" in nki.__version__:
        return "cpu"
    if not Path("/dev/neuron0").exists():
        pytest.skip("there is no Neuron device")
    return "neuron"


def only_call(path):
    trace = tracediff.open(path)
    [call] = trace.calls.values()
    return trace, call.settings, {entry.name: entry.read() for entry in trace}


@pytest.mark.parametrize(
    ("launch", "cores"),
    [
        (lambda nki, k: nki.simulate(k)(A, B), 1),
        (lambda nki, k: nki.simulate(k[2])(A, b=B), 2),
        (lambda nki, k: nki.simulate(k)[2](A, B), 2),
        (lambda nki, k: nki.simulate(tracediff.kernel(k))(A, B), 1),
        (
            lambda _, k: importlib.import_module("nki.simulator").simulate_kernel(
                k, (A, B), {}, lnc=2
            ),
            2,
        ),
    ],
)
def test_the_simulator(tmp_path, nki, kernels, monkeypatch, launch, cores):
    monkeypatch.setenv("NKI_PRECISE_FP", "1")
    with tracediff.record(tmp_path):
        result = launch(nki, kernels.add)
    trace, settings, tensors = only_call(tmp_path)
    assert list(tensors) == ["add:input", "add:input.b", "add:output"]
    assert np.array_equal(tensors["add:output"], result)
    assert (settings["launch.cores"], settings["launch.precise_fp"]) == (cores, "1")
    assert trace.kernels_ran_on == ["the NKI simulator"]
    assert trace.environment["nki"] == nki.__version__


def test_a_sweep_with_a_core_count_is_compared_with_numpy(tmp_path, nki, kernels):
    few = {"arg0.shape[0]": [1, 127], "arg0.shape[1]": [1, 17]}
    for name, add in (("a", lambda a, b: a + b), ("b", None)):
        with tracediff.record(tmp_path / name):
            tracediff.sweep(add or nki.simulate(kernels.add)[2], A, B, name="add", sizes=few)
    report = tracediff.compare(tmp_path / "a", tmp_path / "b")
    assert report.passed, report
    assert tracediff.open(tmp_path / "b").kernels_ran_on == ["the NKI simulator"]


def test_a_plain_call_that_is_simulated_and_calls_another(tmp_path, kernels, monkeypatch):
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    with tracediff.record(tmp_path):
        kernels.twice[2](torch.tensor(A))
    _, settings, tensors = only_call(tmp_path)
    assert settings["launch.on"] == "the NKI simulator"
    assert np.array_equal(tensors["twice:output"], 2 * A)


def test_a_device_against_the_simulator_and_numpy(tmp_path, nki, kernels, device):
    with tracediff.record(tmp_path / "numpy"):
        tracediff.kernel(np.add)(A, B)
    with tracediff.record(tmp_path / "simulator"):
        nki.simulate(kernels.add_into)(A, B, np.full_like(A, np.nan))
    with tracediff.record(tmp_path / "device"):
        kernels.add(A, B)
    report = tracediff.compare(*(tmp_path / name for name in ("numpy", "simulator", "device")))
    assert report.passed
    text = str(tracediff.compare(tmp_path / "simulator", tmp_path / "device"))
    assert "the NKI simulator (the reference's kernels)" in text
    assert "a Neuron device (the candidate's kernels)" in text


def test_a_custom_operator_inside_a_model(tmp_path, kernels, device):
    torch_neuronx = importlib.import_module("torch_neuronx")

    @torch_neuronx.nki_op("tests::add", mutates_args={})
    def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch_neuronx.wrap_nki(kernels.add)[2](a, b)

    class Model(torch.nn.Module):
        def forward(self, x):
            return add(x, x)

    with tracediff.record(tmp_path):
        with torch._subclasses.FakeTensorMode():
            add(torch.empty(4), torch.empty(4))
        Model()(torch.tensor(A, device=device))
    trace = tracediff.open(tmp_path)
    model, kernel = trace.calls.values()
    assert (kernel.parent, kernel.path, kernel.settings["launch.cores"]) == (model.id, "add", 2)
    assert np.array_equal(next(e for e in trace if e.name == "add:output").read(), 2 * A)


def test_the_kernels_of_torch_neuronx_itself_are_not_the_users(tmp_path, nki, kernels):
    def add(a, b):
        return kernels.add(a, b)

    add.__module__ = "torch_neuronx.python_ops.elementwise"
    with tracediff.record(tmp_path):
        assert np.array_equal(nki.simulate(nki.jit(add))(A, B), A + B)
        nki.simulate(kernels.twice)(A)
    assert [call.path for call in tracediff.open(tmp_path).calls.values()] == ["twice"]


def test_an_unmodified_script_and_no_hook_left_behind(tmp_path, nki, kernels):
    script = Path(kernels.__file__).read_text() + "import numpy\nx = numpy.ones((128, 4), 'f4')\n"
    (tmp_path / "script.py").write_text(script + "nki.simulate(add)(x, x)\n")
    command = [sys.executable, "-m", "tracediff", "record", "-o", "trace", "script.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert only_call(tmp_path / "trace")[2]["add:output"].sum() == 1024

    before = nki.simulate, type(kernels.add).__call__
    with tracediff.record(tmp_path / "again"):
        simulated = nki.simulate(kernels.add)
        simulated(A, B)
    assert (nki.simulate, type(kernels.add).__call__) == before
    assert np.array_equal(simulated(A, B), A + B)


def made_type(name, data):
    """Neuron's packed types come from a library of AWS's. These have their names and sizes."""
    data = np.asarray(data)
    return data.view(np.dtype((type(name, (np.void,), {}), data.itemsize)))


@pytest.mark.parametrize(
    ("array", "dtype", "values"),
    [
        (np.uint8([0x77, 0x78]).view(ml_dtypes.float8_e4m3), "float8_e4m3", [240, np.inf]),
        (np.uint8([127, 129]).view(ml_dtypes.float8_e8m0fnu), "float8_e8m0fnu", [1, 4]),
        (made_type("float4_e2m1fn_x4", np.uint16([[0xF721]])), "float4_e2m1fn", [[0.5, 1, 6, -6]]),
        (made_type("float8_e4m3fn_x4", np.uint32([0x7EB84038])), "float8_e4m3fn", [1, 2, -1, 448]),
        (made_type("tfloat32", np.float32([1.5])), "tfloat32", [1.5]),
        (made_type("unheard_of", np.uint16([513])), "unheard_of", [513]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_neurons_types(tmp_path, array, dtype, values):
    with tracediff.record(tmp_path):
        tracediff.log("x", array)
    [entry] = tracediff.open(tmp_path)
    assert (entry.dtype, entry.read().astype(float).tolist()) == (dtype, values)


@pytest.mark.parametrize("name", ["xla", "privateuseone"])
def test_tensors_on_neurons_devices_are_copied_through_cpu(tmp_path, name):
    class OnDevice(torch.Tensor):
        """A double: it says that it is on the device, which is all that the recorder sees."""

        device = torch.device(name, 0)

    with tracediff.record(tmp_path):
        torch.nn.ReLU()(torch.tensor(A).as_subclass(OnDevice))
    trace, _, tensors = only_call(tmp_path)
    assert np.array_equal(tensors["output"], A.clip(0))
    assert trace.environment["devices"] == [f"{name}:0"]
    assert any("no product could be tried" in note for note in trace.notes)
