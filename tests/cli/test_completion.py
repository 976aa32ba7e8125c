import pytest
from click.testing import CliRunner

from tracediff.cli import main


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("com", "plain,compare"),
        ("compare a b --ju", "plain,--junit"),
        ("compare a b --stage gr", "plain,gradients"),
        ("compare a tra", "file,tra"),
        ("record -o t scr", "file,scr"),
        ("record --dtype bf", "plain,bfloat16"),
    ],
)
def test_the_shell_is_offered(typed, offered):
    asked = {"COMP_WORDS": f"tracediff {typed}", "COMP_CWORD": str(len(typed.split()))}
    asked["_TRACEDIFF_COMPLETE"] = "bash_complete"
    assert CliRunner().invoke(main, prog_name="tracediff", env=asked).stdout.split() == [offered]
