import pytest

from tracediff.config.settings import Config, MaskRule, load_config
from tracediff.errors import TracediffError


def rules(config):
    return {str(rule): rule.values for rule in config.tolerances}


def test_with_no_file_nothing_is_set(project):
    assert load_config() == Config()
    assert rules(load_config(tolerances="loss:atol=1")) == {"loss": {"atol": 1}}


def test_a_whole_file(load):
    config = load("""
        strict = true
        ignore = ["*.inv_freq"]

        [tolerances.logits]
        atol = 1e-4

        [tolerances.activations."*.mlp"]
        rel_l2 = 0.01

        [stages]
        "feat*" = "logits"

        [mask]
        lengths = [3, 5]
        padding = "left"

        [[pair]]
        reference = "a"
        candidate = "b"
    """)
    assert rules(config) == {
        "logits": {"atol": 1e-4},
        "activations:*.mlp": {"rel_l2": 0.01},
        "all:*.inv_freq": {"ignore": True},
    }
    assert (config.strict, config.stages) == (True, {"feat*": "logits"})
    assert config.mask == MaskRule(lengths=(3, 5), left=True)
    assert [rule.candidate for rule in config.pairs] == ["b"]
    assert config.found_at.name == "tracediff.toml"


def test_a_file_from_windows_in_another_hand(load):
    lines = ['\ufeffStrict = "Yes"', 'IGNORE = "x"', "[Tolerances.LOSS]", 'Rel-L2 = " 1e-3"']
    lines += ["[Mask]", 'Lengths = ["2", 3.0]', 'Padding = "LEFT"', "[Stages]", 'Y = "Loss"']
    config = load("\r\n".join(lines))
    assert rules(config) == {"loss": {"rel_l2": 1e-3}, "all:x": {"ignore": True}}
    assert (config.strict, config.stages) == (True, {"Y": "loss"})
    assert config.mask == MaskRule(lengths=(2, 3), left=True)


def test_dotted_names_need_no_quotes(load):
    config = load('[tolerances.all.model.layers.0]\natol = 1\n[stages]\nhead.out = "logits"')
    assert rules(config) == {"all:model.layers.0": {"atol": 1}}
    assert config.stages == {"head.out": "logits"}


@pytest.mark.parametrize(
    ("text", "rule"),
    [("mask = false", MaskRule(enabled=False)), ('mask.tensor = "pad"', MaskRule(tensor="pad"))],
)
def test_other_masks(load, text, rule):
    assert load(text).mask == rule


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tolerance.loss]", "Did you mean 'tolerances'"),
        ("[tolerances.gradient]", "Did you mean 'gradients'"),
        ("[tolerances.loss]\nrtoll = 1", "Did you mean 'rtol'"),
        ("[tolerances]\nATOL = 1", r"needs a stage. Put it under \[tolerances.all\]"),
        ("[tolerances]\nloss = 1e-3", "must be a table"),
        ("[tolerances.loss]\natol = true", "must be a number"),
        ("[tolerances.loss]\natol = [1]", "must be a number"),
        ("[tolerances.loss]\natol = 1" + "0" * 400, "must be a number"),
        ("strict = 2", "must be true or false"),
        ("strict = true\nSTRICT = false", "gives strict twice"),
        ("ignore = [1]", "must be text in quotes"),
        ('ignore = ""', "is empty"),
        ('[stages]\nx = "logit"', "Did you mean 'logits'"),
        ('[mask]\ntensor = "m"\nlengths = [1]', "Keep one"),
        ('[mask]\npadding = "both"', '"left" or "right"'),
        ("[mask]\nlengths = [2.5]", "must be a whole number"),
        ("[mask]\nlengths = [-1]", "must be a whole number"),
        ("[mask]\nlength = [1]", "Did you mean 'lengths'"),
        ("atol = ", "is not valid TOML"),
        ("[tool.tracedif]", r"no \[tool.tracediff\] table"),
        ("strict = true\n[tool.tracediff]", r"`strict` is outside \[tool.tracediff\]"),
    ],
    ids=lambda value: value[:40],
)
def test_mistakes_name_the_file_and_the_way_out(load, text, message):
    with pytest.raises(TracediffError, match=rf"tracediff\.toml.*{message}"):
        load(text)


def test_a_named_file_must_be_there_and_readable(project):
    with pytest.raises(TracediffError, match=r"cannot read .*Check the path"):
        load_config(project / "missing.toml")
    (project / "wide.toml").write_text("strict = true", encoding="utf-16")
    with pytest.raises(TracediffError, match="Save it as UTF-8"):
        load_config(project / "wide.toml")


def test_a_named_file_then_tracediff_toml_then_pyproject(project):
    (project / "pyproject.toml").write_text('[tool.ruff]\n[tool.TraceDiff]\nignore = "third"')
    assert list(rules(load_config())) == ["all:third"]
    (project / "tracediff.toml").write_text('ignore = "second"')
    assert list(rules(load_config())) == ["all:second"]
    (project / "other.toml").write_text('[tool.tracediff]\nignore = "first"')
    assert list(rules(load_config("other.toml"))) == ["all:first"]


@pytest.mark.parametrize("root_marker", [".git", "pyproject.toml"])
def test_the_search_goes_up_to_the_root_of_the_project(project, monkeypatch, root_marker):
    (project / "tracediff.toml").write_text("strict = true")
    (project / "inner" / "deep").mkdir(parents=True)
    monkeypatch.chdir(project / "inner" / "deep")
    assert load_config().strict is True
    assert load_config(strict=False).strict is False
    (project / "inner" / root_marker).touch()
    assert load_config().strict is None


def test_a_named_pyproject_must_have_the_table(project):
    (project / "pyproject.toml").write_text("[tool.ruff]")
    with pytest.raises(TracediffError, match=r"no \[tool.tracediff\] table"):
        load_config(project / "pyproject.toml")
