"""What a case of the benchmark is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.ports.port import Port

Plant = Callable[[Any], Any]
"""Changes a model in place, or returns the changed one."""

FLOAT32 = ("float32",)
HALF = ("bfloat16", "float16")
QUANTIZED = ("int8", "Q8_0", "Q4_K_M")
ALL = (*FLOAT32, *HALF)

HELD_OUT_MODELS = {
    *("gemma2", "phi3", "gpt_neox", "mamba", "dots1", "resnet-linen", "train-flax"),
    *(
        "flan-t5",
        "bert",
        "whisper",
        "wav2vec2",
        "nvfp4-outliers",
        "onnx-distilbert",
        "gguf-phi3",
        "gguf-qwen3",
        "gguf-olmo2",
    ),
}
"""No constant of the judge was chosen with these models in sight, nor with held-out faults."""


@dataclass(frozen=True)
class Subject:
    """A float32 reference and a port of it."""

    model: str
    variant: str
    reference: Callable[[], Port]
    candidate: Callable[[str, Plant], Port]
    can_replay: bool = True

    @property
    def name(self) -> str:
        return f"{self.model}-{self.variant}" if self.variant else self.model


@dataclass(frozen=True)
class Fault:
    name: str
    plant: Plant
    stage: str
    module: str
    """The reference's path of the module or parameter to blame."""
    causes: Sequence[str]
    """The kinds of cause that describe it truly."""
    dtypes: Sequence[str] = ALL
    held_out: bool = False


@dataclass(frozen=True)
class Case:
    subject: Subject
    dtype: str
    fault: Fault | None = None

    @property
    def name(self) -> str:
        return f"{self.subject.name}/{self.fault.name if self.fault else 'correct'}/{self.dtype}"

    @property
    def held_out(self) -> bool:
        return self.subject.model in HELD_OUT_MODELS or bool(self.fault and self.fault.held_out)

    def candidate(self) -> Port:
        return self.subject.candidate(self.dtype, self.fault.plant if self.fault else _unchanged)


def planted(subject: Subject, faults: Sequence[Fault]) -> Iterator[Case]:
    return (Case(subject, dtype, fault) for fault in faults for dtype in fault.dtypes)


def _unchanged(model: Any) -> Any:
    return model
