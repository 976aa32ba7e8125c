"""Sketches of single tensors, against the whole tensors as the oracle."""

import math
import shutil
import struct
import zipfile
from itertools import count

import ml_dtypes
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

import tracediff
from tests.golden.commands import archived, run
from tests.golden.test_archive import records_in
from tests.trace.building import BEGIN, END, write_journal, write_trace
from tracediff.measure.engine import measure
from tracediff.measure.layouts import Flip, Permute, Reshape, Slice
from tracediff.measure.sketches.pattern import splitmix64
from tracediff.measure.values import common_sample
from tracediff.measure.view import View
from tracediff.trace.model import Role
from tracediff.trace.quantized.formats import FORMATS
from tracediff.trace.quantized.packing import Packing
from tracediff.trace.stages import Stage
from tracediff.trace.writer import TraceWriter

VALUES = np.random.default_rng(0).standard_normal((4, 30, 64)).astype(np.float32)
NOISE = np.random.default_rng(1).standard_normal(VALUES.shape).astype(np.float32)


@pytest.fixture
def stored(tmp_path):
    numbers = count()

    def stored(*, sketch=False, **tensors):
        path = write_trace(tmp_path / str(next(numbers)), tensors)
        return archived(path, path.with_suffix(".zip"), "--sketch") if sketch else path

    return stored


@pytest.fixture
def verdict(stored):
    def verdict(ours, theirs, tol=()):
        report = tracediff.compare(stored(x=ours, sketch=True), stored(x=theirs), tol=tol)
        assert "the errors are estimates in 1 of 1" in str(report)
        return report.verdict

    return verdict


def views(path):
    return [View(entry) for entry in tracediff.open(path)]


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_the_generator_is_splitmix64():
    assert splitmix64(0, 0, 2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert splitmix64(7, 5, 9).tolist() == splitmix64(7, 0, 9)[5:].tolist()


def test_the_bytes_are_those_that_the_format_describes(stored):
    """Worked out from docs/format.md, with plain integers."""
    values = VALUES[0, :11]
    sketch = stored(x=values, sketch=True)
    with zipfile.ZipFile(sketch) as members:
        raw = members.read(dict(records_in(sketch))["entry"]["sketch"]["chunk"])
    flat, n, groups, count = values.ravel().tolist(), values.size, 11, 128 // 11
    *head, digest = struct.unpack_from("<6d5Q", raw)
    norms, sums, sample = np.split(np.frombuffer(raw[88:], "<f4"), [groups, groups * (1 + count)])
    scale = 2.0 ** math.floor(math.log2(max(map(abs, flat))))
    assert head[:9] == pytest.approx([min(flat), max(flat), np.mean(flat), 0, 0, scale, 0, 0, 0])
    assert digest == xxh3_64_intdigest(values.tobytes())
    assert norms * scale == pytest.approx(np.linalg.norm(values, axis=1), rel=1e-6)

    words, expected = splitmix64(2, 0, n).tolist(), [0.0] * (groups * count)
    for i, value in enumerate(flat):
        c = (words[i // 4] >> 16 * (i % 4)) & 4095
        weight = (1 + (c // 256 - 7.5) / 64) * (-1) ** (c // 128)
        expected[i // 64 * count + c % 128 % count] += weight * value
    assert sums * scale == pytest.approx(expected, rel=1e-6)

    w, e = splitmix64(1, 0, 190).tolist(), [1 + k * (n - 2) // 190 for k in range(191)]
    places = [0, *(e[k] + w[k] % (e[k + 1] - e[k]) for k in range(190)), n - 1]
    assert sample.tolist() == [flat[place] for place in places]


@pytest.mark.parametrize(
    "where",
    [np.s_[:], np.s_[..., 7], np.s_[2, 11], np.s_[1, 2, 3]],
    ids=["everywhere", "one channel", "one row", "one element"],
)
def test_estimates_are_unbiased_and_within_their_margin(stored, where):
    random = np.random.default_rng(2)
    noises = (1e-3 * random.standard_normal(VALUES.shape) for _ in range(60))
    others = {f"x{n}": changed(VALUES, where, (VALUES + x)[where]) for n, x in enumerate(noises)}
    [whole], [sketch] = views(stored(x=VALUES)), views(stored(x=VALUES, sketch=True))
    ratios, within = [], []
    for other in views(stored(**others)):
        true, estimate = measure(whole, other), measure(sketch, other)
        assert estimate.candidate_size == pytest.approx(true.candidate_size, rel=1e-6)
        assert true.max_abs <= estimate.error_ceiling
        ratios.append(estimate.error_size / true.error_size)
        within.append(ratios[-1] <= estimate.margin)
    assert np.mean(np.square(ratios)) == pytest.approx(1, abs=0.25)
    assert all(within)


@pytest.mark.parametrize(
    "layout",
    [
        (Permute((1, 2, 0)),),
        (Reshape((4, 30, 8, 8)), Permute((0, 1, 3, 2)), Reshape((120, 64))),
        (Flip((0, 2)), Permute((2, 0, 1)), Reshape((-1,))),
    ],
)
def test_a_sketch_may_be_seen_through_a_layout(stored, layout):
    whole, sketch = (views(stored(x=VALUES, sketch=s))[0].then(*layout) for s in (False, True))
    same, other = views(stored(same=whole.read(), other=whole.read() * np.float32(1.01)))
    assert measure(same, sketch).is_identical
    assert measure(other, sketch).relative_error == pytest.approx(0.01, rel=0.25)
    part = Slice(0, 1, sketch.shape[0] // 2)
    positions, (ours, theirs) = common_sample([sketch.then(part), same.then(part)])
    assert 40 < positions.size < 120
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (np.float64, 1e300),
        (np.float64, 1e-300),
        (np.float32, 1e37),
        (np.float32, 1e-30),
        (np.float16, 1e3),
        (ml_dtypes.bfloat16, 1),
        (np.complex64, 1j),
        (np.complex128, 1 + 1j),
    ],
)
def test_any_type_and_magnitude(verdict, dtype, size):
    exact = VALUES.astype(np.float64) * size
    ours, eps = exact.astype(dtype), float(ml_dtypes.finfo(dtype).eps)
    assert verdict(ours, ours) == "pass"
    assert verdict(ours, (exact * (1 + eps * np.sign(NOISE.astype(float)))).astype(dtype)) == "pass"
    assert verdict(ours, (exact * (1 + 0.2 * NOISE)).astype(dtype)) == "fail"
    assert verdict(np.zeros_like(ours), ours) == "fail"
    assert verdict(ours, np.zeros_like(ours)) == "fail"


def test_two_swapped_elements_do_not_cancel(stored):
    [sketch] = views(stored(x=VALUES, sketch=True))
    swaps = {f"x{n}": changed(VALUES, (0, 0, [0, n]), VALUES[0, 0, [n, 0]]) for n in range(1, 64)}
    missed = [not measure(sketch, other).error_size for other in views(stored(**swaps))]
    assert sum(missed) <= 1


def test_integers_are_compared_exactly(verdict):
    ids = np.arange(20_000).reshape(-1, 100)
    assert verdict(ids, ids.astype(np.int32)) == "pass"
    assert verdict(ids + 2**62, changed(ids, (7, 7), 708) + 2**62) == "fail"
    assert verdict(ids, changed(ids, (7, 7), 0), "all:mismatch_fraction=0.01") == "inconclusive"


def test_nans_and_infinities_must_be_in_the_same_places(verdict):
    infinite, nan = (changed(VALUES, (1, 1, 1), x) for x in (np.inf, np.nan))
    assert verdict(infinite, infinite) == "pass"
    assert verdict(infinite, changed(VALUES, (1, 1, 2), np.inf)) == "fail"
    assert verdict(infinite, changed(VALUES, (1, 1, 1), -np.inf)) == "fail"
    assert verdict(nan, nan) == "fail"
    assert verdict(nan, nan, "all:equal_nan") == "pass"


def test_fills_neither_raise_an_alarm_nor_hide_a_fault(verdict):
    causal = np.tri(30, 64, dtype=bool)
    scores = np.where(causal, VALUES, np.float32(-1e9))
    assert verdict(scores, np.where(causal, VALUES, -np.inf)) == "pass"
    assert verdict(np.where(causal, VALUES, -np.inf), scores) == "pass"
    assert verdict(scores, np.where(causal, 1.01 * VALUES, scores)) == "fail"
    assert verdict(scores, changed(scores, (0, 0, 1), 0)) == "fail"


def test_a_large_value_that_is_no_fill_may_be_rounded(verdict):
    massive = changed(VALUES, np.s_[0, 0, :2], [-10_000, -5_001])
    assert verdict(massive, massive.astype(ml_dtypes.bfloat16)) == "pass"


@pytest.mark.parametrize(
    ("tolerance", "error", "expected"),
    [
        ("exact", 0, "pass"),
        ("exact", 1e-7, "fail"),
        ("rel_l2=1e-3", 5e-4, "pass"),
        ("rel_l2=1e-3", 1e-3, "inconclusive"),
        ("rel_l2=1e-3", 2e-3, "fail"),
        ("atol=1e-3", 1e-6, "pass"),
        ("atol=1e-3", 1e-4, "inconclusive"),
        ("atol=1e-3", 1e-3, "fail"),
        ("max_abs=1e-3", 1e-6, "pass"),
        ("max_abs=1e-3", 1e-4, "inconclusive"),
        ("max_abs=1e-3", 1e-3, "fail"),
        ("argmax,kl=1", 0, "pass"),
        ("argmax", 1e-6, "inconclusive"),
    ],
)
def test_a_given_tolerance_passes_only_if_a_sketch_can_show_it(verdict, tolerance, error, expected):
    assert verdict(VALUES, VALUES + np.float32(error) * NOISE, f"all:{tolerance}") == expected


def test_one_element_beyond_a_tolerance_never_passes(verdict):
    assert verdict(VALUES, changed(VALUES, (2, 3, 4), 9), "all:atol=1") == "inconclusive"
    last_bit = changed(VALUES, (2, 3, 4), np.nextafter(VALUES[2, 3, 4], np.float32(9)))
    assert verdict(VALUES, last_bit, "all:exact") == "fail"


def test_a_quantised_tensor_keeps_the_error_of_its_format(tmp_path, stored):
    matrix = VALUES.reshape(-1, 64)
    step = np.abs(matrix).max() / 127
    packing = Packing(FORMATS["qint8"], matrix.shape, matrix.shape, "float32")
    packed = packing.joined(1.0, [np.float32([step])], np.int8(np.round(matrix / step)).ravel())
    writer = TraceWriter(tmp_path / "t")
    writer.add_entry(packed, name="x", stage=Stage.ACTIVATIONS, step=0, role=Role.NAMED)
    writer.close()
    sketch = archived(tmp_path / "t", tmp_path / "t.zip", "--sketch")
    assert tracediff.compare(sketch, tmp_path / "t", tol="all:exact").passed
    report = tracediff.compare(sketch, stored(x=matrix))
    assert report.passed
    assert "only full tensors could compare the codes and scales of x" in str(report)
    assert (
        tracediff.compare(sketch, stored(x=matrix + 0.05 * NOISE.reshape(-1, 64))).verdict == "fail"
    )


class TestStrangers:
    @pytest.fixture
    def unzipped(self, stored, tmp_path):
        shutil.unpack_archive(sketch := stored(x=VALUES, sketch=True), tmp_path / "t")
        return tmp_path / "t", dict(records_in(sketch))["entry"]

    @pytest.mark.parametrize(
        ("fields", "of_sketch"),
        [
            ({"noise": [1.0, 2.0]}, {}),
            ({"noise": [1.0, -2.0, 1.0]}, {}),
            ({"noise": ["1", None, []]}, {}),
            ({"shape": [4]}, {}),
            ({"shape": [1, 7680]}, {}),
            ({"chunk": "0-000000/c.0"}, {}),
            ({}, {"chunk": "../outside/c.0"}),
            ({}, {"chunk": 3}),
            ({}, {"mask": [4, 30]}),
            ({}, {"mask": [4, 30, 1]}),
            ({}, {"mask": 1}),
            ({}, {"fills": "yes"}),
        ],
    )
    def test_a_record_that_does_not_fit_is_damage(self, unzipped, fields, of_sketch):
        folder, entry = unzipped
        write_journal(folder, BEGIN, ("entry", entry), END)
        run("verify", folder)
        entry |= fields | {"sketch": entry["sketch"] | of_sketch}
        write_journal(folder, BEGIN, ("entry", entry), END)
        assert "is damaged" in run("verify", folder, status=2)

    @pytest.mark.parametrize("offset", [0, 40, 88, 200])
    def test_so_is_an_impossible_figure_under_a_valid_checksum(self, unzipped, offset):
        folder, entry = unzipped
        raw = bytearray((path := folder / entry["sketch"]["chunk"]).read_bytes())
        struct.pack_into("<d", raw, offset, math.nan)
        path.write_bytes(raw)
        entry["sketch"]["checksum"] = xxh3_128_hexdigest(raw)
        write_journal(folder, BEGIN, ("entry", entry), END)
        assert "impossible figures" in run("verify", folder, status=2)
