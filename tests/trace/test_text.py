import pytest

from tracediff.errors import TracediffError, unknown
from tracediff.text import byte_size, counted, dotted, listed, printable
from tracediff.trace.stages import Stage


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (printable("é \x1b[2J\n\u202e\udc80"), r"é \x1b[2J\n\u202e\udc80"),
        (counted(1, "pair"), "1 pair"),
        (counted(1200, "pair"), "1,200 pairs"),
        (listed("ab"), "a, b"),
        (listed(range(6)), "0, 1, 2, 3 and 2 more"),
        (dotted("", "layers", 0), "layers.0"),
        (byte_size(999), "999 B"),
        (byte_size(999_600), "1 MB"),
        (byte_size(2.5e12), "2.5 TB"),
    ],
)
def test_wording(actual, expected):
    assert actual == expected


def test_a_misspelt_name_gets_the_nearest_in_its_own_case():
    assert "Did you mean 'MLX'?" in str(unknown("backend", "mlxx", ["MLX", "torch"]))
    assert "Choose from: MLX, torch." in str(unknown("backend", "zzz", ["MLX", "torch"]))


def test_a_stage_is_read_in_any_case():
    assert Stage.parse(" Logits ") is Stage.LOGITS
    with pytest.raises(TracediffError, match="Did you mean 'gradients'"):
        Stage.parse("gradient")
