import pytest

from tests.recorders.keras_recorder.conftest import run_python

pytestmark = pytest.mark.slow


# JAX compiles everything again for each recording, so it runs only what its own path can break.
@pytest.mark.parametrize(
    ("backend", "chosen", "count"),
    [("torch", "not each_hook_raises", 28), ("jax", "frozen or activations or turned_off", 3)],
)
def test_keras_passes_the_conformance_suite(backend, chosen, count, tmp_path):
    done = run_python(
        backend,
        *("pytest", "tests/recorders/conformance", "-k", chosen, "--basetemp", tmp_path),
        CONFORMANCE_LIBRARIES="tests.recorders.libraries.for_keras:Keras",
    )
    assert int(done.stdout.rpartition(" passed")[0].split()[-1]) >= count
