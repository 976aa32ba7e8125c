"""Whatever happens to a trace's files, the verdict is the true one or there is none."""

import random
import shutil
from collections import Counter

import pytest

import tracediff
from tests.golden.commands import archived, contents, run, some_tensors
from tests.trace.building import write_trace
from tracediff.trace import packs

pytestmark = pytest.mark.slow

SEEDS = range(100)


def flip(data, chance):
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)


def cut(data, chance):
    del data[chance.randrange(len(data)) :]


def blank(data, chance):
    start = chance.randrange(len(data))
    data[start : start + 64] = bytes(len(data[start : start + 64]))


def drop(data, chance):
    start = chance.randrange(len(data))
    del data[start : start + chance.randint(1, 200)]


def insert(data, chance):
    start = chance.randrange(len(data))
    data[start:start] = chance.randbytes(chance.randint(1, 20))


def damage_file(path, chance):
    data = bytearray(path.read_bytes())
    chance.choice([flip, flip, flip, cut, blank, drop, insert])(data, chance)
    path.write_bytes(data)


def damage_folder(folder, chance):
    """Returns the files that were touched."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    chunks = [path for path in files if path.name.startswith("c.")]
    kind = chance.choice(["chunk", "chunk", "journal", "any", "loss", "half copy", "swap"])
    if kind == "swap":
        a, b = chance.sample(chunks, 2)
        data = a.read_bytes()
        a.write_bytes(b.read_bytes())
        b.write_bytes(data)
        return [a, b]
    if kind in ("loss", "half copy"):
        lost = chance.sample(files, 1 if kind == "loss" else len(files) // 2)
        for path in lost:
            path.unlink()
        return lost
    among = {"chunk": chunks, "journal": [folder / "index" / "rank-0.jsonl"], "any": files}[kind]
    damage_file(path := chance.choice(among), chance)
    return [path]


@pytest.fixture(params=["alone", "in packs"])
def traces(tmp_path_factory, request, monkeypatch):
    if request.param == "alone":
        request.getfixturevalue("unpacked")
    monkeypatch.setattr(packs, "PACK_BYTES", 640)
    folder = tmp_path_factory.mktemp("traces")
    tensors = some_tensors()
    good = write_trace(folder / "good", tensors)
    wrong = write_trace(folder / "wrong", tensors | {"layer3": tensors["layer3"] * 1.01})
    return good, wrong


def outcome(damaged, traces, chance):
    """Either every command refuses the trace, or it still holds every bit."""
    good, wrong = traces
    order = chance.choice([slice(None), slice(None, None, -1)])
    same = run("compare", *[damaged, good][order], status=[0, 2])
    if not same.startswith("PASS"):
        run("compare", *[damaged, wrong][order], status=[1, 2] if "INCONCLUSIVE" in same else 2)
        return run("verify", damaged, status=2)
    assert contents(damaged) == contents(good)
    run("compare", *[damaged, wrong][order], status=1)
    run("verify", damaged, status=[0, 2])
    return None


def test_100_damaged_folders(traces, tmp_path):
    refused = Counter()
    for seed in SEEDS:
        chance = random.Random(seed)
        damaged = shutil.copytree(traces[0], tmp_path / str(seed))
        touched = damage_folder(damaged, chance)
        message = outcome(damaged, traces, chance)
        keys = {path.relative_to(damaged).as_posix() for path in touched}
        names = [entry.name for entry in tracediff.open(traces[0]) if entry.data.key in keys]
        if any(path.suffix == ".jsonl" for path in touched):
            assert message, seed
        elif names and (message or not any("pack" in key for key in keys)):  # Packs end in zeros.
            assert any(repr(name) in message for name in names), seed
        refused[message is not None] += 1
    assert refused[True] > 70


def test_100_damaged_archives(traces, tmp_path):
    archive, refused = archived(traces[0], tmp_path / "good.zip"), Counter()
    for seed in SEEDS:
        chance = random.Random(seed)
        damage_file(damaged := shutil.copy(archive, tmp_path / f"{seed}.zip"), chance)
        refused[outcome(damaged, traces, chance) is not None] += 1
    assert refused[True] > 50
