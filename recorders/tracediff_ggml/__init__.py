"""The recorder for llama.cpp, which runs its models as graphs of ggml."""

from tracediff.recorder import Recorder, install_command

RECORDER = Recorder(
    hooks={"llama_cpp": "tracediff_ggml.hooks:install"},
    pretrained="tracediff_ggml.pretrained:load",
    pretrained_options=("layers", "length"),
    pretrained_extras=("gguf", "llama-cpp"),
    native="tracediff_ggml.native:run",
    how_to_install=install_command("gguf"),
)
