"""What users may rely on. Add to these lists; never change or remove what is in them."""

import inspect
import re
from dataclasses import fields
from pathlib import Path
from typing import get_args

import click
import numpy as np
import pytest

import tracediff
from tests.toys import net, run
from tracediff.cli import main
from tracediff.config.tolerances import Tolerance
from tracediff.explain.context import Kind
from tracediff.golden.fixture import Golden

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = (DOCS / "reference.md").read_text()
MODEL = "--model --backend --dtype --device --prompt --generate --layers --padded --length"
PROGRAM = f"-o --output -m --exec --force {MODEL}"
FLAGS = {
    "check": f"-o --output --force --no-replay --no-sandbox {MODEL} "
    "--include --exclude --depth --steps --activation-grads --no-dropout "
    "--no-lines --config --tol --stage --strict --no-strict --baseline --json --markdown "
    "--junit --html --partial --summary --tensor --scheduler -v --verbose",
    "record": f"{PROGRAM} --include --exclude --stage --depth --steps --activation-grads "
    "--no-dropout --no-lines --sketch-weights --noise --no-sandbox",
    "compare": "--config --tol --stage --strict --no-strict --baseline --json --markdown --junit "
    "--html --partial --summary --tensor --scheduler -v --verbose",
    "align": "-o --output --config --force",
    "replay": f"{PROGRAM} --weights --isolate --upcast --stress --config --no-sandbox",
    "extract": "-o --output --step --model --plain --force",
    "archive": "--stage --include --sketch --baseline --anonymous --force",
    "verify": "",
    "show": "-v --verbose",
    "doctor": "",
}
COMPARING = "(reference, *candidates, config=None, tol=(), stages=(), strict=None, baseline=None)"
SIGNATURES = {
    "record": "(path, *, force=False, include=(), exclude=(), stages=(), depth=None, steps=None, "
    "activation_grads=False, no_dropout=False, no_lines=False, sketch_weights=False)",
    "log": "(name, value, stage='activations')",
    "step": "()",
    "kernel": "(function=None, *, name=None)",
    "case": "(**labels)",
    "check_kernel": "(reference, candidate, *example, only=None, **options)",
    "sweep": "(kernel, *example, name=None, **options)",
    "Quantized": (
        "(format, codes, scales, *, biases=None, zero_points=None, global_scale=None, "
        "amax=None, amax_divisor=2688, shape=None, block=None, swizzled=False, "
        "transposed=False, high_nibble_first=False)"
    ),
    "compare": COMPARING,
    "assert_close": COMPARING,
    "open": "(path)",
    "load_call": "(path)",
}
ATTRIBUTES = {
    "report": "passed verdict first_divergence odd_one_out comparisons to_dict",
    "divergence": "stage step reference candidate cause kind evidence where source ranks block "
    "lines",
    "trace": "path complete notes environment",
    "entry": "name stage step dtype shape rank absent read",
    "call": "inputs parameters outputs settings",
}
TOLERANCE_KEYS = (
    "atol rtol mismatch_fraction rel_l2 max_abs exact argmax top1 kl finite nonzero equal_nan "
    "ignore"
)
KINDS = (
    "accumulation activation all_reduce attention_scale cache clamp eps factor finite heads "
    "inputs lost_update mask missing nan nibble_order nonzero normalization offset optimizer "
    "overflow padding permutation position precision quantizer_rounding quantizer_scale random "
    "reduction replicas residual scale_rounding setting shape shift softmax statistic "
    "stopped_gradient swizzle ties transpose unfinished unwritten weights argument operation "
    "sampling"
)


def bare_signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def is_shown_option(parameter):
    return isinstance(parameter, click.Option) and not parameter.hidden


def test_the_commands_and_their_flags():
    found = {
        name: {x for p in c.params if is_shown_option(p) for x in p.opts + p.secondary_opts}
        for name, c in main.commands.items()
        if not c.hidden
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_the_functions():
    assert set(tracediff.__all__) == {*SIGNATURES, "TracediffError", "__version__"}
    assert {name: bare_signature(getattr(tracediff, name)) for name in SIGNATURES} == SIGNATURES


def test_the_fixture_and_the_tolerances():
    assert bare_signature(Golden.__call__) == (
        "(self, name='', *, reference=None, config=None, tol=(), strict=None, sketch=False, "
        "**recording)"
    )
    assert {field.name for field in fields(Tolerance)} == set(TOLERANCE_KEYS.split())


@pytest.mark.parametrize("kind", ATTRIBUTES)
def test_the_objects(tmp_path, kind):
    path = run(tmp_path / "a", net(depth=1))
    np.savez(tmp_path / "b.npz", output=np.ones(1))
    report, trace = tracediff.compare(path, tmp_path / "b.npz"), tracediff.open(path)
    objects = {"report": report, "divergence": report.first_divergence, "trace": trace}
    objects |= {"entry": next(iter(trace)), "call": tracediff.load_call(path)}
    assert [name for name in ATTRIBUTES[kind].split() if not hasattr(objects[kind], name)] == []


def test_the_kinds_of_cause():
    assert set(get_args(Kind)) == set(KINDS.split())
    method = (DOCS / "method.md").read_text()
    assert [kind for kind in get_args(Kind) if f"`{kind}`" not in method] == []


def test_the_reference_page_names_it_all():
    names = [*FLAGS, *tracediff.__all__, *" ".join([*FLAGS.values(), *ATTRIBUTES.values()]).split()]
    assert set(names) - set(re.findall(r"[-\w]+", REFERENCE)) == {"--output", "--verbose"}
