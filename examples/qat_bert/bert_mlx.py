"""A port of transformers' BertForSequenceClassification to MLX, with the checkpoint's names."""

import mlx.core as mx
from mlx import nn


class Group(nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


class Residual(nn.Module):
    def __init__(self, given, config):
        super().__init__()
        self.dense = nn.Linear(given, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def __call__(self, x, skipped):
        return self.LayerNorm(self.dense(x) + skipped)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.attention = Group(output=Residual(width, config))
        self.attention.self = Group(
            **{n: nn.Linear(width, width) for n in ("query", "key", "value")}
        )
        self.intermediate = Group(dense=nn.Linear(width, config.intermediate_size))
        self.output = Residual(config.intermediate_size, config)

    def __call__(self, x, mask):
        projected = (self.attention.self[name](x) for name in ("query", "key", "value"))
        q, k, v = (p.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for p in projected)
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
        x = self.attention.output(mixed.swapaxes(1, 2).reshape(x.shape), x)
        return self.output(nn.gelu(self.intermediate.dense(x)), x)


class Classifier(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.bert = Group(
            embeddings=Group(
                word_embeddings=nn.Embedding(config.vocab_size, width),
                position_embeddings=nn.Embedding(config.max_position_embeddings, width),
                token_type_embeddings=nn.Embedding(config.type_vocab_size, width),
                LayerNorm=nn.LayerNorm(width, config.layer_norm_eps),
            ),
            encoder=Group(layer=[Layer(config) for _ in range(config.num_hidden_layers)]),
            pooler=Group(dense=nn.Linear(width, width)),
        )
        self.classifier = nn.Linear(width, config.num_labels)

    def __call__(self, input_ids, attention_mask, token_type_ids):
        tables = self.bert.embeddings
        x = tables.word_embeddings(input_ids) + tables.token_type_embeddings(token_type_ids)
        x = tables.LayerNorm(x + tables.position_embeddings(mx.arange(input_ids.shape[1])[None]))
        for layer in self.bert.encoder.layer:
            x = layer(x, attention_mask[:, None, None, :] > 0)
        return self.classifier(mx.tanh(self.bert.pooler.dense(x[:, 0])))
