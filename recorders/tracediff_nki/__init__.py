"""The NKI recorder, for kernels on AWS Neuron and in its simulator."""

from tracediff.recorder import Recorder

RECORDER = Recorder(
    hooks={
        "nki": "tracediff_nki.hooks:install",
        "nki.simulator": "tracediff_nki.hooks:install_for_simulator",
        "torch_neuronx": "tracediff_nki.hooks:install_for_torch",
    },
    checks="tracediff_nki.checkup:checks",
    how_to_install="it comes with the AWS Neuron SDK",
)
