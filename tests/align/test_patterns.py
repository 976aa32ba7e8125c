from tracediff.align.map_file import RuleLine, merged_into_patterns


def fold(names, others=()):
    lines = [RuleLine(ours, (theirs,), "") for ours, theirs in names.items()]
    return {line.name: line.texts[0] for line in merged_into_patterns(lines, [*names, *others])}


def test_numbers_that_move_together_become_a_formula():
    names = {f"layers.{n}.fc2": f"Dense_{2 * n + 1}" for n in range(12)}
    assert fold(names) == {"layers.{n}.fc2": "Dense_{2*n+1}"}


def test_a_pattern_never_covers_a_name_that_it_would_get_wrong():
    names = {"h.0": "b.0", "h.1": "b.2", "h.2": "b.1"}
    assert fold(names) == names
    assert fold({"h.0": "b.0", "h.1": "b.1"}, others=["h.2"]) == {"h.0": "b.0", "h.1": "b.1"}
