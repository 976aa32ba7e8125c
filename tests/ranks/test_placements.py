"""Inferred, configured and declared placements, on tensors whose parts are known."""

import tracemalloc
from itertools import count

import numpy as np
import pytest

import tracediff
from tests.trace.building import add
from tracediff.pipeline import result_of
from tracediff.trace.stages import Stage
from tracediff.trace.writer import TraceWriter

X, Y = np.random.default_rng(0).normal(size=(2, 12, 24)).astype(np.float32)


@pytest.fixture
def write(tmp_path):
    """Each keyword has a tensor for each rank: an array, or an array and its placement."""
    numbers = count()

    def write(stage=Stage.ACTIVATIONS, **tensors):
        path, ranks = tmp_path / str(next(numbers)), len(next(iter(tensors.values())))
        for rank in range(ranks):
            writer = TraceWriter(path, rank=rank, ranks=ranks)
            for name, parts in tensors.items():
                array, placement = (
                    parts[rank] if type(parts[rank]) is tuple else (parts[rank], None)
                )
                add(writer, name, array, stage=stage, path=name, placement=placement)
            writer.close()
        return path

    return write


def configured(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    return {"config": tmp_path / "config.toml"}


SPLITS = {
    "rows": np.split(X, 3),
    "uneven columns": np.array_split(X, 5, axis=1),
    "rows in turn": [X[rank::4] for rank in range(4)],
    "fused": [X.reshape(12, 3, 2, 4)[:, :, rank].reshape(12, 12) for rank in range(2)],
    "a grid": [part for half in np.split(X, 2) for part in np.split(half, 2, axis=1)],
}


@pytest.mark.parametrize("parts", SPLITS.values(), ids=SPLITS)
def test_a_split_is_inferred_and_one_wrong_element_on_any_rank_is_found(write, parts):
    ranks = range(len(parts))
    grid = [Y + rank // 2 for rank in ranks] if len(parts) == 4 else [Y for _ in ranks]
    reference = write(x=[X])
    tracediff.assert_close(reference, write(x=parts, other=grid))
    for rank in ranks:
        wrong = [part.copy() for part in parts]
        wrong[rank][1, 2] += 0.1
        assert tracediff.compare(reference, write(x=wrong, other=grid)).first_divergence.ranks == (
            rank,
        )


def test_heads_are_joined_on_their_own_axis_beside_one_of_length_one(write):
    heads = X.reshape(3, 4, 1, 24)
    judgement = result_of(write(x=[heads]), [write(x=np.split(heads, 2, axis=1))]).worst.judgement
    assert [entry.shape for entry in judgement.alignment.candidate] == [heads.shape]


def test_a_partial_sum_stands_only_if_a_whole_follows(write):
    reference = write(product=[X], reduced=[X])
    tracediff.assert_close(reference, write(product=[X - Y, Y], reduced=[X, X]))
    report = tracediff.compare(reference, write(product=[X - Y, Y], reduced=[X - Y, Y]))
    assert report.first_divergence.kind == "all_reduce"


def test_a_term_that_is_scaled_names_its_rank(write):
    faulty = write(product=[X - Y, 1.01 * Y], reduced=[X + 0.01 * Y] * 2)
    assert tracediff.compare(write(product=[X], reduced=[X]), faulty).first_divergence.ranks == (1,)


def test_gradients_are_partial_only_where_the_config_says_so(write, tmp_path):
    traces = write(Stage.GRADIENTS, w=[X]), write(Stage.GRADIENTS, w=[X - Y, X + Y])
    assert tracediff.compare(*traces).first_divergence.kind == "all_reduce"
    tracediff.assert_close(*traces, **configured(tmp_path, '[placement.candidate]\n"w*" = "mean"'))
    assert (
        tracediff.compare(*traces, **configured(tmp_path, 'placement.w = "sum"')).verdict == "fail"
    )


def test_the_config_gives_a_split_that_is_never_inferred(write, tmp_path):
    parts = [X.reshape(12, 6, 2, 2)[:, :, rank].reshape(12, 12) for rank in range(2)]
    traces = write(x=[X]), write(x=parts)
    assert tracediff.compare(*traces).verdict == "fail"
    tracediff.assert_close(*traces, **configured(tmp_path, 'placement.x = "split -1 in 6"'))


@pytest.mark.parametrize(
    ("rule", "message"),
    [("split 2", r"its ranks hold the shapes \[6, 24\]"), ("sharded", 'must be "replicated"')],
)
def test_a_rule_that_cannot_hold_is_refused(write, tmp_path, rule, message):
    traces = write(x=[X]), write(x=np.split(X, 2))
    with pytest.raises(tracediff.TracediffError, match=message):
        tracediff.compare(*traces, **configured(tmp_path, f'placement.x = "{rule}"'))


def test_a_rule_that_matches_nothing_is_noted(write, tmp_path):
    options = configured(tmp_path, 'placement.y = "sum"')
    report = tracediff.compare(write(x=[X]), write(x=[X, X]), **options)
    assert "'y' in [placement] matches no tensor" in str(report)


@pytest.mark.parametrize("is_reference", [False, True])
@pytest.mark.parametrize("odd", [1.001 * X, Y, np.where(X > 2, np.nan, X), 0 * X])
def test_the_replica_that_disagrees_is_named_on_either_side(write, odd, is_reference):
    traces = [write(x=[X]), write(x=[X, X, odd])]
    assert tracediff.compare(*traces[:: -1 if is_reference else 1]).first_divergence.ranks == (2,)


def test_replicas_may_differ_by_rounding_but_not_by_all_that_the_other_side_may(write):
    tracediff.assert_close(write(x=[X]), write(x=[X, np.nextafter(X, 9)]))
    coarse = write(x=[X.astype(np.float16)])
    tracediff.assert_close(coarse, write(x=[X + 1e-4 * Y]))
    first = tracediff.compare(coarse, write(x=[X, X, X + 1e-4 * Y])).first_divergence
    assert (first.kind, first.ranks) == ("replicas", (2,))


def test_ranks_whose_shapes_fit_together_in_no_way_fail(write):
    for parts in ([X, X[:6, :6]], [X[:6, :6], X]):
        assert tracediff.compare(write(x=[X]), write(x=parts)).verdict == "fail"


def test_a_declared_placement_is_not_second_guessed(write):
    whole = {"shape": [12, 24], "offset": [0, 0]}
    mean = [(X - Y, whole | {"divisor": 2}), (X + Y, whole | {"divisor": 2, "term": 1})]
    tracediff.assert_close(write(x=[X]), write(x=mean))
    swapped = [(X[6:], whole), (X[:6], whole | {"offset": [6, 0]})]
    tracediff.assert_close(write(x=[np.roll(X, 6, 0)]), write(x=swapped))
    assert tracediff.compare(write(x=[X]), write(x=swapped)).verdict == "fail"


@pytest.mark.parametrize(
    "placement",
    [
        {},
        {"shape": [12, 24], "offset": [1, 0]},
        {"shape": [12, 24], "offset": [0, "0"]},
        {"shape": [12, 24], "offset": [0, 0], "divisor": 0},
        {"shape": [1 << 40, 24], "offset": [0, 0]},
        {"shape": [24], "devices": [{"ids": [0], "offset": [0], "shape": [24], "version": 12}]},
        {"shape": [24], "devices": [{"ids": [0], "offset": [0], "shape": [8], "version": 0}]},
    ],
)
def test_a_placement_that_makes_no_whole_is_damage(write, placement):
    with pytest.raises(tracediff.TracediffError, match="is damaged"):
        tracediff.compare(write(x=[X]), write(x=[(X, placement)] * 2))


@pytest.mark.parametrize("cut", [lambda x: np.split(x, 2, axis=1), lambda x: [x / 4, x * 0.75]])
def test_a_large_tensor_is_never_whole_in_memory(write, cut):
    large = np.random.default_rng(0).random((4100, 4096), np.float32)
    traces = write(x=[large], after=[large]), write(x=cut(large), after=[large, large])
    tracemalloc.start()
    try:
        tracediff.assert_close(*traces)
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 2
    finally:
        tracemalloc.stop()
