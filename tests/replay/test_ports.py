"""Correct ports whose loops or formats could mislead a replay."""

import mlx.core as mx
import pytest

import tracediff
from benchmarks.faults import conversion_faults, gguf_faults, loop_faults
from benchmarks.ports import seq2seq
from benchmarks.ports.replaying import replayed
from benchmarks.replay.running import blamed

pytestmark = pytest.mark.slow


def loop_case(name):
    return next(case for case in loop_faults.cases() if case.name == name)


def test_weights_that_a_replay_upcasts_are_no_update_between_micro_batches(tmp_path):
    assert blamed(loop_case("loop-micro-batches/correct/bfloat16"), tmp_path) == []


def test_a_beam_search_keeps_its_own_tokens_and_refuses_an_upcast(tmp_path, capsys):
    assert blamed(loop_case("loop-beams/correct/float32"), tmp_path, stress=True) == []
    assert blamed(loop_case("loop-beams/correct/bfloat16"), tmp_path) is None
    assert "Replay it with greedy decoding" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*(deprecated|Please use quant_min)")
@pytest.mark.parametrize("name", ["cache", "torchao-int8"])
def test_stress_allows_for_quantisation(tmp_path, name):
    [case] = (c for c in conversion_faults.cases() if c.name == f"converted-{name}/correct/float32")
    assert blamed(case, tmp_path, stress=True) == []


def test_a_real_model_follows_its_quantised_file_though_some_rows_cancel(tmp_path):
    [case] = (case for case in gguf_faults.cases() if case.name == "gguf-smollm2/correct/Q8_0")
    assert blamed(case, tmp_path) == []


def test_weights_reach_an_embedding_that_the_reference_ties_under_four_names(tmp_path):
    def unloaded():
        port = seq2seq.in_mlx("float32")
        port.model.apply(lambda weight: 0.1 * mx.random.normal(weight.shape))
        return port

    with tracediff.record(reference := tmp_path / "a"):
        seq2seq.in_torch().run()
    assert tracediff.compare(reference, replayed(reference, unloaded, tmp_path / "b", weights=True))
