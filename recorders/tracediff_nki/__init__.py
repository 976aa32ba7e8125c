"""The NKI recorder, for kernels on AWS Neuron and in its simulator."""

from tracediff.capture.recorder import Recorder

RECORDER = Recorder(hooks={})
