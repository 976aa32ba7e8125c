"""`tracediff.sweep`: runs the cases of `check_kernel` inside a recording."""

from collections.abc import Callable
from typing import Any, Unpack

from tracediff.capture import api
from tracediff.capture.kernel import Kernel, unlaunched
from tracediff.capture.launch import name_of
from tracediff.errors import TracediffError
from tracediff.kernels.cases import EXAMPLE, Cases, KernelOptions
from tracediff.kernels.example import Example
from tracediff.kernels.recording import record_case
from tracediff.kernels.running import BoundKernel, with_buffers
from tracediff.progress import progress


def sweep(
    kernel: Callable[..., Any],
    *example: Any,
    name: str | None = None,
    **options: Unpack[KernelOptions],
) -> None:
    """Record `kernel` on many cases that are made from the example's arguments.

    Sweep the reference with the same example and options, anywhere, and compare the two traces.
    """
    if (session := api.active) is None:
        raise TracediffError(
            "tracediff.sweep records its cases, so it needs a recording. Run the script with "
            "`tracediff record`, or use tracediff.check_kernel to compare two kernels now."
        )
    function, _ = unlaunched(kernel)
    name = name or (kernel.launch.name if isinstance(kernel, Kernel) else name_of(function))
    with session.paused:
        cases = Cases(Example.of(function, example), options)
        runner = with_buffers(BoundKernel.for_example(kernel, cases))
        usual = runner.run(EXAMPLE, runner.cases.inputs_of(EXAMPLE)).values
        admitted = list(filter(runner.cases.admits, runner.cases))
    with progress(f"Sweeping {name}", len(admitted)) as advance:
        for case in admitted:
            record_case(runner, case, name, usual)
            advance(1)
