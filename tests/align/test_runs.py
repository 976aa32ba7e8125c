"""Rows and tokens pair by content, and that hides no fault."""

import pytest
import torch
from torch import nn
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    DataCollatorWithFlattening,
    DynamicCache,
    LlamaConfig,
    LlamaForCausalLM,
)

import tracediff

pytestmark = pytest.mark.slow

TEXTS = [[1, 5, 29, 23, 18, 7], [1, 17, 12, 9], [1, 5, 11, 3, 30], [1, 8, 2]]
IMAGES = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=40, num_hidden_layers=2, pad_token_id=0, initializer_range=0.2, **sizes
    )
    model = LlamaForCausalLM(config).eval()
    model.generation_config.eos_token_id = None
    return model


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 5))


@pytest.fixture
def compared(tmp_path):
    def compare(ours, theirs, build=llama):
        """The verdict, or else the blame, which is the same whichever side is the reference."""
        for name, program in (("a", ours), ("b", theirs)):
            model = build()
            with tracediff.record(tmp_path / name, force=True):
                program(model)
        reports = [tracediff.compare(tmp_path / a, tmp_path / b) for a, b in ("ab", "ba")]
        return tuple(
            r.first_divergence.reference if r.first_divergence else r.verdict for r in reports
        )

    return compare


PASS = ("pass", "pass")


def padded(texts, *, left=False, length=None, positions=True):
    length = length or max(map(len, texts))
    pads = [[0] * (length - len(text)) for text in texts]
    ids = torch.tensor([p + t if left else t + p for t, p in zip(texts, pads, strict=True)])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "use_cache": False}
    return batch | ({"position_ids": ((ids > 0).cumsum(1) - 1).clamp(0)} if positions else {})


def batches(*groups, **options):
    return lambda model: [model(**padded([TEXTS[n] for n in g], **options)) for g in groups]


def spoiled(program, path="model.layers.1.mlp.up_proj"):
    def run(model):
        model.get_submodule(path).register_forward_hook(lambda _, __, y: y * 1.01)
        program(model)

    return run


def packed(model, **more):
    batch = DataCollatorWithFlattening(return_position_ids=True)([{"input_ids": t} for t in TEXTS])
    return model(
        input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False, **more
    )


WHOLE = batches([0, 1, 2, 3])
REARRANGED = {
    "sorted": batches([0, 2, 1, 3]),
    "other batches": batches([3, 1, 2], [0]),
    "one by one": batches([2], [0], [3], [1]),
    "padded on the left": batches([0, 1, 2, 3], left=True),
    "a copy as filler": batches([0, 1, 2], [3, 3, 3], length=8),
    "an empty row as filler": lambda model: model(**padded([*TEXTS, []])),
    "a constant warm-up": lambda model: [model(**padded([[1] * 4])), WHOLE(model)],
    "packed": packed,
}


@pytest.mark.parametrize("way", REARRANGED)
def test_texts_pair_wherever_they_lie(compared, way):
    assert compared(WHOLE, REARRANGED[way]) == PASS
    assert set(compared(WHOLE, spoiled(REARRANGED[way]))) == {"model.layers.1.mlp.up_proj"}


def test_packed_documents_must_not_attend_to_each_other(compared):
    found = compared(WHOLE, lambda model: packed(model, attention_mask=torch.ones(1, 18)))
    assert set(found) == {"model.layers.0.self_attn"}


def test_wrong_positions_after_left_padding(compared):
    def unshifted(model):
        model(**padded(TEXTS, left=True) | {"position_ids": torch.arange(6).expand(4, 6)})

    assert set(compared(WHOLE, unshifted)) == {"position_ids"}


def test_a_text_that_is_left_out_or_changed(compared):
    assert compared(WHOLE, batches([2, 0], [3]))[0] != "pass"
    changed = [TEXTS[2], TEXTS[0], [1, 17, 13, 9], TEXTS[3]]
    assert set(compared(WHOLE, lambda model: model(**padded(changed)))) == {"input_ids"}
    assert set(compared(batches([0, 0]), batches([0, 2]))) == {"input_ids"}


def test_a_second_end_of_text_is_no_padding(compared):
    ours, theirs = ([1, 5, 9, 2, *more] for more in ([], [2]))
    found = compared(*(lambda model, t=t: model(torch.tensor([t])) for t in (ours, theirs)))
    assert set(found) == {"input_ids"}


@pytest.mark.parametrize("temperature", [1, 2])
def test_a_result_is_compared_at_its_real_tokens(compared, temperature):
    def scores(left, divisor):
        return lambda model: (model(**padded(TEXTS, left=left)).logits / divisor).log_softmax(-1)

    assert (compared(scores(False, 1), scores(True, temperature)) == PASS) is (temperature == 1)


def images(*groups, finish=lambda y: y):
    return lambda model: finish(torch.cat([model(IMAGES[list(g)]) for g in groups]))


@pytest.mark.parametrize(
    "program",
    [
        images([5, 2, 0, 1, 4, 3]),
        images([4, 5], [0, 1, 2, 3]),
        lambda model: model(torch.cat([IMAGES, torch.zeros(2, 3, 8, 8)])),
    ],
    ids=["shuffled", "other batches", "filler"],
)
def test_images_pair_wherever_they_lie(compared, program):
    assert compared(images(range(6)), program, convnet) == PASS
    assert set(compared(images(range(6)), spoiled(program, "3"), convnet)) == {"3"}


def test_data_in_the_place_of_filler_differ(compared):
    blank = IMAGES * (torch.arange(6) > 0)[:, None, None, None]
    assert set(compared(images(range(6)), lambda model: model(blank), convnet)) == {"input"}


def test_a_result_may_stay_in_the_order_of_its_batch_but_not_be_put_back_wrongly(compared):
    order, plain = torch.tensor([5, 2, 0, 1, 4, 3]), images(range(6), finish=torch.tanh)
    for finish, is_right in (
        (torch.tanh, True),
        (lambda y: y.tanh()[order.argsort()], True),
        (lambda y: y.tanh()[order], False),
        (lambda y: y.index_select(0, order).tanh(), False),
        (torch.sigmoid, False),
    ):
        assert (compared(plain, images(order.tolist(), finish=finish), convnet) == PASS) is is_right


@pytest.mark.parametrize(
    ("order", "is_put_back", "verdict"),
    [
        ([5, 2, 0, 1, 4, 3], False, "fail"),
        ([5, 2, 0, 1, 4, 3], True, "pass"),
        ([0, 1, 2, 3, 4, 5], False, "pass"),
    ],
)
def test_a_variable_that_is_left_in_another_order_is_no_pass(tmp_path, order, is_put_back, verdict):
    def record(name, rows, size):
        model = convnet()
        with tracediff.record(tmp_path / name):
            scores = torch.cat([model(batch).tanh() for batch in IMAGES[rows].split(size)])
            if is_put_back:
                scores = scores[rows.argsort()]
        return tmp_path / name

    traces = record("a", torch.arange(6), 6), record("b", torch.tensor(order), 4)
    report = tracediff.compare(*traces)
    assert report.verdict == verdict
    assert tracediff.compare(*traces, tol=["results:scores:ignore"]).passed


class Guided(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, prompt):
        return self.layer(x + prompt)


def test_rows_with_one_input_are_told_apart_by_their_context(compared):
    x, prompts = IMAGES[:1, 0], IMAGES[1:3, 0]

    def apart(model):
        return model(x, prompts[1:]), model(x, prompts[:1])

    assert compared(lambda model: model(torch.cat([x, x]), prompts), apart, Guided) == PASS


def training(order, *, validates=False):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows in order:
            if validates:
                with torch.no_grad():
                    model(IMAGES[:3].flip(-1))
            optimizer.zero_grad()
            model(IMAGES[rows]).square().mean().backward()
            optimizer.step()

    return train


def test_training_may_shuffle_a_batch_but_not_the_batches(compared):
    plain = training([[0, 1, 2], [3, 4, 5]])
    assert compared(plain, training([[2, 0, 1], [4, 3, 5]], validates=True), convnet) == PASS
    assert set(compared(plain, training([[3, 4, 5], [0, 1, 2]]), convnet)) == {"input"}


def test_packed_training_agrees_with_padded(compared):
    def in_rows(model):
        batch = padded(TEXTS)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        model(**batch, labels=labels).loss.backward()

    def in_one_row(model):
        model(
            **DataCollatorWithFlattening()([{"input_ids": t} for t in TEXTS]), use_cache=False
        ).loss.backward()

    assert compared(in_rows, in_one_row) == PASS


PROMPT = torch.tensor([[1, 5, 29, 23, 5, 29, 23, 5]])


def generating(**options):
    return lambda model: model.generate(PROMPT, max_new_tokens=5, do_sample=False, **options)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"use_cache": False}),
        ({}, {"prompt_lookup_num_tokens": 2, "eos_token_id": 2}),
        ({"num_beams": 3}, {"num_beams": 3, "use_cache": False}),
    ],
    ids=["no cache", "speculative", "beams"],
)
def test_tokens_pair_by_what_they_come_after(compared, ours, theirs):
    assert compared(generating(**ours), generating(**theirs)) == PASS
    found = compared(generating(**ours), spoiled(generating(**theirs)))
    assert set(found) == {"model.layers.1.mlp.up_proj"}


def test_beams_whose_cache_is_not_reordered(compared, monkeypatch):
    def careless(model):
        monkeypatch.setattr(DynamicCache, "reorder_cache", lambda *_: None)
        generating(num_beams=3)(model)

    found = compared(generating(num_beams=3, use_cache=False), careless)
    assert set(found) == {"model.layers.0.self_attn"}


def test_drafts_that_stay_in_the_cache(compared):
    def careless(model):
        cache = DynamicCache()
        model(torch.cat([PROMPT, torch.tensor([[39]])], 1), cache=cache)
        for token in chosen[0, 8:12]:
            model(token.view(1, 1), cache=cache)

    chosen = generating()(llama())
    assert "pass" not in compared(generating(), careless)


def test_a_batch_of_prompts_against_each_alone(compared):
    def together(model):
        batch = padded(TEXTS[:2], left=True, positions=False) | {"use_cache": True}
        model.generate(**batch, max_new_tokens=4, do_sample=False)

    def apart(model):
        for text in TEXTS[1::-1]:
            model.generate(torch.tensor([text]), max_new_tokens=4, do_sample=False)

    assert compared(together, apart) == PASS
    assert set(compared(together, spoiled(apart))) == {"model.layers.1.mlp.up_proj"}


def test_prompts_that_are_padded_with_no_mask(compared):
    def together(model):
        """As a server does, whose cache knows each prompt's length."""
        ids = padded(TEXTS[:2])["input_ids"]
        cache, mask = model(ids).cache, torch.cat([ids > 0, torch.ones(2, 1, dtype=bool)], 1)
        places = {"attention_mask": mask, "position_ids": torch.tensor([[6], [4]])}
        model(torch.tensor([[3], [4]]), cache=cache, **places)

    def apart(model):
        for text, token in zip(TEXTS, (3, 4), strict=False):
            model(torch.tensor([[token]]), cache=model(torch.tensor([text])).cache)

    assert compared(together, apart) == PASS


def test_a_draft_model_is_no_part_of_its_target(compared):
    draft = llama()
    for weight in draft.parameters():
        weight.data += torch.randn_like(weight) / 10
    assert compared(generating(), generating(assistant_model=draft, eos_token_id=2))[0] == "pass"


def test_beams_of_several_sources(compared):
    sources = torch.tensor([[0, 5, 9, 23, 2], [0, 17, 12, 8, 2]])

    def bart():
        torch.manual_seed(0)
        sizes = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 32, "init_std": 0.2}
        return BartForConditionalGeneration(BartConfig(vocab_size=40, **sizes)).eval()

    def together(model):
        model.generate(sources, num_beams=2, max_new_tokens=4, use_cache=False)

    def apart(model):
        return [model.generate(row[None], num_beams=2, max_new_tokens=4) for row in sources]

    assert compared(together, apart, bart) == PASS
