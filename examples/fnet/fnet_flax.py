"""A Flax port of FNetForPreTraining, with names of its own, and the conversion of its weights."""

import flax.linen as nn
import jax.numpy as jnp

EPS = 1e-12


class Block(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(EPS, name="mix_norm")(x + jnp.fft.fft2(x).real)
        y = nn.Dense(x.shape[-1], name="down")(nn.gelu(nn.Dense(self.hidden, name="up")(x)))
        return nn.LayerNorm(EPS, name="out_norm")(x + y)


class FNet(nn.Module):
    config: object

    @nn.compact
    def __call__(self, ids):
        config, width = self.config, self.config.hidden_size
        words = nn.Embed(config.vocab_size, width, name="words")
        x = words(ids) + nn.Embed(config.type_vocab_size, width, name="types")(jnp.zeros_like(ids))
        places = nn.Embed(config.max_position_embeddings, width, name="places")
        x = nn.LayerNorm(EPS, name="norm")(x + places(jnp.arange(ids.shape[1])[None]))
        x = nn.Dense(width, name="project")(x)
        for number in range(config.num_hidden_layers):
            x = Block(config.intermediate_size, name=f"block_{number}")(x)
        sentence = nn.Dense(2, name="nsp")(jnp.tanh(nn.Dense(width, name="pool")(x[:, 0])))
        x = nn.LayerNorm(EPS, name="mlm_norm")(nn.gelu(nn.Dense(width, name="mlm_dense")(x)))
        bias = self.param("mlm_bias", nn.initializers.zeros, config.vocab_size)
        return {"next_sentence": sentence, "masked_tokens": words.attend(x) + bias}


def converted(model):
    def dense(layer):
        return {"kernel": layer.weight.detach().numpy().T, "bias": layer.bias.detach().numpy()}

    def norm(layer):
        return {"scale": layer.weight.detach().numpy(), "bias": layer.bias.detach().numpy()}

    given, head = model.fnet.embeddings, model.cls.predictions
    tables = {"words": "word", "types": "token_type", "places": "position"}
    params = {
        name: {"embedding": getattr(given, f"{theirs}_embeddings").weight.detach().numpy()}
        for name, theirs in tables.items()
    }
    params |= {"norm": norm(given.LayerNorm), "project": dense(given.projection)}
    for number, layer in enumerate(model.fnet.encoder.layer):
        params[f"block_{number}"] = {
            "mix_norm": norm(layer.fourier.output.LayerNorm),
            "up": dense(layer.intermediate.dense),
            "down": dense(layer.output.dense),
            "out_norm": norm(layer.output.LayerNorm),
        }
    params |= {"pool": dense(model.fnet.pooler.dense), "nsp": dense(model.cls.seq_relationship)}
    params |= {"mlm_dense": dense(head.transform.dense), "mlm_norm": norm(head.transform.LayerNorm)}
    return {"params": params | {"mlm_bias": head.decoder.bias.detach().numpy()}}
