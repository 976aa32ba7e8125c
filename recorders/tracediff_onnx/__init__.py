"""The ONNX Runtime recorder."""

from tracediff.recorder import Recorder, install_command

RECORDER = Recorder(
    hooks={
        "onnxruntime": "tracediff_onnx.hooks:install",
        "onnxruntime.quantization": "tracediff_onnx.converters:pause_calibration",
        "torch.onnx": "tracediff_onnx.converters:pause_torch_export",
        "optimum.exporters.onnx.convert": "tracediff_onnx.converters:pause_optimum_export",
    },
    pretrained="tracediff_onnx.pretrained:load",
    pretrained_options=("layers", "padded", "length"),
    extractors={".onnx": "tracediff_onnx.extraction:write"},
    checks="tracediff_onnx.checkup:checks",
    how_to_install=install_command("onnx"),
)
