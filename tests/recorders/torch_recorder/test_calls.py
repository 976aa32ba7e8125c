"""PyTorch's own traps in a forward pass."""

import gc
import threading

import pytest
import torch
import transformers
from numpy.testing import assert_array_equal
from torch import nn

import tracediff

X = torch.tensor([[1.0, -2.0, 0.5], [0.25, 3.0, -1.0]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True))

    def forward(self, x):
        return self.body(x) * 2

    def encode(self, x):
        return self.body(x)


def tiny_gpt():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def test_a_module_under_two_names_is_called_by_each(record):
    shared = nn.Linear(3, 3)
    with record() as made:
        nn.Sequential(shared, nn.Tanh(), shared)(X)
    assert made.paths() == ["", "0", "1", "2"]
    assert made.labels("parameters") == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_calling_forward_directly_keeps_the_root_and_the_names(record):
    with record() as made:
        y = Model().forward(X)
    assert made.paths() == ["", "body", "body.0", "body.1"]
    assert_array_equal(made.read("inputs", "x"), X)
    assert_array_equal(made.read("logits", "output"), y.detach())


def test_another_method_of_a_model_keeps_the_names(record):
    with record() as made:
        Model().encode(X)
    assert made.paths() == ["body", "body.0", "body.1"]
    assert {call.root for call in made.trace.calls.values()} == {"Model"}


def test_two_models_of_one_class_are_told_apart(record):
    teacher, student = Model(), Model()
    with record() as made:
        teacher(X), student(X), teacher(X)
    roots = [call.root for call in made.trace.calls.values() if call.parent is None]
    assert roots == ["Model", "Model#2", "Model"]


def test_a_module_made_during_the_call_is_named_by_its_class(record):
    class Improvised(nn.Module):
        def forward(self, x):
            return nn.Tanh()(nn.Tanh()(x))

    with record() as made:
        Improvised()(X)
    assert made.paths() == ["", "Tanh", "Tanh_1"]


def test_a_global_helper_module_is_named_under_each_caller(record):
    helper = nn.Tanh()

    class Layer(nn.Module):
        def forward(self, x):
            return helper(helper(x))

    with record() as made:
        nn.Sequential(Layer(), Layer())(X)
    assert made.paths() == ["", "0", "0.Tanh", "0.Tanh", "1", "1.Tanh", "1.Tanh"]


def test_an_argument_that_the_root_changes_is_one_of_its_results(record):
    class Fill(nn.Module):
        def forward(self, x, out):
            out.copy_(x)

    with record() as made:
        Fill()(X, out=torch.zeros(2, 3))
    assert not made.read("inputs", "out").any()
    assert_array_equal(made.read("logits", "changed.out"), X)


def test_a_transformers_model_gives_logits_loss_and_cache_their_stages(record):
    tokens = torch.tensor([[1, 2, 3]])
    with record() as made:
        result = tiny_gpt()(input_ids=tokens, labels=tokens, use_cache=True)
    assert made.labels("inputs") == ["input_ids", "labels"]
    assert made.labels("logits") == ["logits"]
    assert made.read("loss", "loss") == result.loss.item()
    assert {entry.stage for entry in made.entries(cached=True)} == {"activations"}


def test_generate_records_the_cache_as_it_was_before_each_call(record):
    tokens = torch.tensor([[1, 2, 3]])
    with record() as made:
        tiny_gpt().generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=2)
    assert made.paths().count("transformer.h.0.attn") == 2
    given = made.entries(cached=True, role="input", occurrence=1)
    returned = made.entries(cached=True, role="output", occurrence=1, path="")
    assert [entry.shape[2] for entry in given] == [3, 3]
    assert [entry.shape[2] for entry in returned] == [4, 4]


def test_the_fused_encoder_layer_shows_its_modules(record):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    with record() as made, torch.no_grad():
        layer(torch.ones(1, 2, 4))
    assert {"self_attn", "linear1", "norm2"} <= set(made.paths())
    assert "module by module" in made.notes
    assert not layer._forward_hooks


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_padded_encoder_s_nested_tensors_are_kept_padded(record):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.rand(2, 3, 4), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        plain = encoder(x, src_key_padding_mask=padding)
        with record() as made:
            encoder(x, src_key_padding_mask=padding)
    assert made.entry("activations", "layers.0:output").shape == (2, 3, 4)
    torch.testing.assert_close(torch.tensor(made.read("logits", "output")), plain)


def test_a_lazy_module_s_weights_are_recorded(record):
    with record() as made:
        nn.Sequential(nn.LazyLinear(2))(X)
    assert made.entry("parameters", "0.weight").shape == (2, 3)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda: torch.vmap(nn.Linear(3, 3))(X), "inside torch.vmap"),
        (lambda: (nn.Tanh()(X), nn.Tanh()(X.to("meta"))), "meta or fake"),
    ],
)
def test_tensors_without_values_are_noted(record, run, reason):
    with record() as made:
        run()
    assert reason in made.notes


def test_sparse_and_conjugate_tensors_are_kept_by_value(record):
    with record() as made:
        nn.Identity()([X.to_sparse(), (X * 1j).conj()])
    assert_array_equal(made.read("logits", "output.0"), X)
    assert_array_equal(made.read("logits", "output.1"), X.numpy() * -1j)


def test_threads_keep_their_own_call_stacks(record):
    both_inside = threading.Barrier(2)

    class Waiting(Model):
        def forward(self, x):
            both_inside.wait()
            return self.body(x)

    with record() as made:
        threads = [threading.Thread(target=Waiting(), args=(X,)) for _ in range(2)]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
    calls = made.trace.calls
    inner = [call for call in calls.values() if call.parent is not None]
    assert len(inner) == 6
    assert all(call.root == calls[call.parent].root for call in inner)


def test_no_dropout_reaches_attention_and_recurrent_layers(record):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True)
    recurrent, x = nn.LSTM(4, 4, 2, dropout=0.5), torch.rand(1, 3, 4)
    with record(no_dropout=True) as made:
        layer(x), layer.self_attn(x, x, x), recurrent(x)
    assert not made.entries(after_draw=True)
    assert (layer.training, recurrent.dropout) == (True, 0.5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* (is deprecated|not supported)")
def test_a_scripted_model_is_recorded_as_a_whole(record):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    scripted, x = torch.jit.script(model), torch.ones(1, 4)
    with record() as plain:
        model(x)
    with record() as made:
        assert torch.equal(scripted(x), model[1].forward(model[0].forward(x)))
    assert (made.labels("parameters"), "TorchScript" in made.notes) == (
        ["0.weight", "0.bias"],
        True,
    )
    tracediff.assert_close(plain.path, made.path, stages=["parameters", "logits"])


@pytest.mark.filterwarnings("ignore:.*(quantiz|quantis).*")
def test_models_that_are_collected_at_any_moment_do_no_harm(record):
    thresholds = gc.get_threshold()
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40))).eval()
    with record() as made:
        gc.set_threshold(20, 1, 1)
        try:
            quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        finally:
            gc.set_threshold(*thresholds)
        result = quantized(torch.ones(1, 4))
    assert made.trace.complete
    assert result.tolist() in [entry.read().tolist() for entry in made.entries("logits")]
