"""The PyTorch recorder."""

from tracediff.recorder import Recorder, install_command

RECORDER = Recorder(
    hooks={
        "torch": "tracediff_torch.hooks:install",
        "torch._dynamo": "tracediff_torch.compiled:install",
        "torch_xla.core.xla_model": "tracediff_torch.lazy:hook_reduction",
        "triton.runtime.jit": "tracediff_torch.triton_kernels:install",
    },
    children={"torch": "tracediff_torch.children:sign_of_a_run"},
    pretrained="tracediff_torch.pretrained:load",
    pretrained_options=("layers", "padded", "length"),
    arrays={"torch": "tracediff_torch.arrays:TorchArrays"},
    checks="tracediff_torch.checkup:checks",
    how_to_install=install_command("torch"),
    ranks={"torch.distributed": "tracediff_torch.workers:own_rank"},
    launchers={"torch.distributed.run": "tracediff_torch.workers:start"},
)
