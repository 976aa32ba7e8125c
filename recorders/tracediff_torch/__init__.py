"""The PyTorch recorder."""

from tracediff.capture.recorder import Recorder

RECORDER = Recorder(
    hooks={
        "torch": "tracediff_torch.hooks:install",
        "torch._dynamo": "tracediff_torch.compiled:install",
    },
    pretrained="tracediff_torch.pretrained:load",
    ranks={"torch.distributed": "tracediff_torch.workers:own_rank"},
    launchers={"torch.distributed.run": "tracediff_torch.workers:start"},
)
