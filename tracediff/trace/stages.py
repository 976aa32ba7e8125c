"""The stages of a training step, in the order of cause."""

from enum import StrEnum

from tracediff.errors import unknown


class Stage(StrEnum):
    INPUTS = "inputs"
    PARAMETERS = "parameters"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    LOSS = "loss"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer"
    UPDATES = "updates"
    RESULTS = "results"

    @classmethod
    def parse(cls, text: str) -> "Stage":
        try:
            return cls(str(text).strip().lower())
        except ValueError:
            raise unknown("stage", text, map(str, cls)) from None


COMPUTED = (Stage.ACTIVATIONS, Stage.LOGITS)
"""What a model's own code makes in the forward pass."""
FORWARD = (Stage.INPUTS, *COMPUTED)
BEFORE_BACKWARD = (*FORWARD, Stage.LOSS)
