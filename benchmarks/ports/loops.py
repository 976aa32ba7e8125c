"""One small model, and the loops that people write around it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

TEXTS = [[1, 5, 29, 23, 18, 7], [1, 17, 12, 9], [1, 5, 11, 3, 30], [1, 8, 2]]
PROMPT = torch.tensor([[1, 5, 29, 23, 5, 29, 23, 5]])
Loop = Callable[[Any], object]


def llama() -> Any:
    return _decoder("llama")


def gemma2() -> Any:
    return _decoder("gemma2", head_dim=16, num_key_value_heads=2, query_pre_attn_scalar=16)


def _decoder(kind: str, **more: Any) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=40,
        num_hidden_layers=2,
        pad_token_id=0,
        initializer_range=0.1,
        **sizes,
        **more,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.eos_token_id = None
    return model


def gpt2() -> Any:
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=40, n_embd=32, n_layer=2, n_head=2, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


def padded(texts: Sequence[list[int]], *, left: bool = False, length: int = 0) -> dict[str, Any]:
    length = length or max(map(len, texts))
    pads = [[0] * (length - len(text)) for text in texts]
    ids = torch.tensor([p + t if left else t + p for t, p in zip(texts, pads, strict=True)])
    real = (ids > 0).long()
    positions = (real.cumsum(1) - 1).clamp(0)
    return {"input_ids": ids, "attention_mask": real, "position_ids": positions, "use_cache": False}


def batches(*groups: Sequence[int], **options: Any) -> Loop:
    return lambda model: [model(**padded([TEXTS[n] for n in g], **options)) for g in groups]


def packed(model: Any, **more: Any) -> Any:
    ids = torch.tensor([[token for text in TEXTS for token in text]])
    positions = torch.tensor([[place for text in TEXTS for place in range(len(text))]])
    return model(input_ids=ids, position_ids=positions, use_cache=False, **more)


def generating(tokens: int = 5, **options: Any) -> Loop:
    return lambda model: model.generate(PROMPT, max_new_tokens=tokens, do_sample=False, **options)


def training(
    *steps: Sequence[Sequence[int]], validates: bool = False, divides: bool = True, clip: float = 0
) -> Loop:
    """Each step is its micro-batches, and each of those its texts."""

    def train(model: Any) -> None:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for step in steps:
            if validates:
                with torch.no_grad():
                    model(PROMPT, use_cache=False)
            for texts in step:
                ids = torch.tensor([TEXTS[n][:3] for n in texts])
                logits = model(ids, use_cache=False).logits[:, :-1].float()
                loss = torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:])
                (loss / len(step) if divides else loss).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()

    return train


def transcriber() -> Any:
    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.1}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=40, num_mel_bins=64, max_source_positions=15, **sizes, **heads, **tokens
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def transcribing(steps: int, dtype: torch.dtype = torch.float32, hop: int = 100) -> Loop:
    """The spectrogram is worked out in `dtype`."""

    def transcribe(model: Any) -> None:
        sound = torch.randn(4000, generator=torch.Generator().manual_seed(0)).cumsum(0).to(dtype)
        window = torch.hann_window(126, dtype=dtype)
        spectrum = torch.stft(sound, 126, hop, window=window, return_complex=True)
        features = spectrum.abs().square().log10()[None, :, :30].to(model.dtype)
        states, tokens, cache = model.model.encoder(features), torch.tensor([[1, 2]]), None
        for _ in range(steps):
            output = model(encoder_outputs=states, decoder_input_ids=tokens, cache=cache)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.cache

    return transcribe
