"""The PyTorch recorder."""

from tracediff.capture.recorder import Recorder

RECORDER = Recorder(
    hooks={
        "torch": "tracediff_torch.hooks:install",
        "torch._dynamo": "tracediff_torch.compiled:install",
    },
    pretrained="tracediff_torch.pretrained:load",
)
