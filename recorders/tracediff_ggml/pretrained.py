"""Runs a GGUF file with llama-cpp-python."""

from contextlib import closing
from pathlib import Path

import llama_cpp
from llama_cpp._internals import LlamaModel
from llama_cpp._logger import set_verbose

from tracediff.recorder import Forward, PretrainedRun, TracediffError, folder_until_exit
from tracediff_ggml.shortening import with_first_layers

_ALL_LAYERS = -1


def load(run: PretrainedRun) -> Forward:
    if not Path(run.model).is_file():
        raise TracediffError(
            f"there is no file at {run.model}. --backend llama.cpp takes a .gguf file, as "
            "llama.cpp's convert_hf_to_gguf.py writes."
        )
    if run.dtype != "float32":
        raise TracediffError("a GGUF file has its own types. Leave out --dtype.")
    batches = list(run.batches(_tokens(run)))
    file = (
        with_first_layers(run.model, run.layers, folder_until_exit()) if run.layers else run.model
    )

    def forward() -> None:
        length = max(len(batch.rows[0]) for batch in batches) + run.generate
        # It can be watched only if it is loaded once recording has begun.
        model = llama_cpp.Llama(
            str(file),
            n_gpu_layers=0 if run.device in (None, "cpu") else _ALL_LAYERS,
            n_ctx=length,
            n_batch=length,
            n_ubatch=length,
            logits_all=True,
            type_k=llama_cpp.GGML_TYPE_F32,
            type_v=llama_cpp.GGML_TYPE_F32,
            verbose=False,
        )
        for batch in batches:
            model.reset()
            model.eval(batch.rows[0])
            for _ in range(batch.generate):
                model.eval([int(model.scores[model.n_tokens - 1].argmax())])

    return forward


def _tokens(run: PretrainedRun) -> list[int]:
    """With the special tokens that the model asks for, as transformers' `encode` gives them."""
    set_verbose(False)
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    with closing(LlamaModel(path_model=run.model, params=parameters, verbose=False)) as vocabulary:
        return list(vocabulary.tokenize(run.prompt.encode(), add_bos=True, special=True))
