"""SmolLM2 in MLX, with a planted bug: one layer has the default RoPE base, not the model's."""

import mlx.core as mx
from mlx import nn
from mlx_lm import load

PROMPT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."

model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
model.set_dtype(mx.float32)

attention = model.layers[17].self_attn
attention.rope = nn.RoPE(attention.rope.dims, base=10_000)

logits = model(mx.array([tokenizer.encode(PROMPT)]))
print("next token:", repr(tokenizer.decode(logits[0, -1].argmax().item())))
