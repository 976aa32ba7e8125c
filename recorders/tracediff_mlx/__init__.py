"""The MLX recorder."""

from tracediff.recorder import Recorder, install_command

RECORDER = Recorder(
    hooks={
        "mlx.core": "tracediff_mlx.hooks:install",
        "mlx.nn": "tracediff_mlx.modules:install",
        "mlx.optimizers": "tracediff_mlx.optimizers:install",
    },
    children={"mlx.nn": "tracediff_mlx.children:sign_of_a_run"},
    pretrained="tracediff_mlx.pretrained:load",
    pretrained_options=("layers", "padded", "length"),
    arrays={"mlx.core": "tracediff_mlx.arrays:MlxArrays"},
    checks="tracediff_mlx.checkup:checks",
    how_to_install=install_command("mlx"),
)
