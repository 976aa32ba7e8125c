"""Every tensor file of a folder is compared, or named as one that could not be."""

import json
import pickle
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
import zarr
from safetensors.numpy import save_file

import tracediff
from tests.golden.commands import archived, run
from tracediff.errors import TracediffError

_random = np.random.default_rng(0)
WEIGHTS = {f"layers.{n}.weight": _random.standard_normal((8, 8), np.float32) for n in range(2)}
HEAD = _random.standard_normal((4, 8), np.float32)


class Trainer:
    """A class that no restricted loader knows."""

    def __init__(self, **fields):
        vars(self).update(fields)


def as_torch(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


def checkpoint(folder):
    folder.mkdir()
    shards = {key: f"model-0000{n}-of-00002.safetensors" for n, key in enumerate(WEIGHTS, 1)}
    for key, name in shards.items():
        save_file({key: WEIGHTS[key]}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps({"saved_in": folder.name}))
    return folder


EXTRAS = {
    "2_Dense/linear.weight": (
        "2_Dense/model.safetensors",
        lambda path, x: save_file({"linear.weight": x}, path),
    ),
    "head.weight": ("head.safetensors", lambda path, x: save_file({"head.weight": x}, path)),
    "logits": ("logits.npy", np.save),
    "a/b/out/x": ("a/b/out.npz", lambda path, x: np.savez(path, x=x)),
    "hidden": ("hidden.pt", lambda path, x: torch.save(torch.tensor(x), path)),
    "run/a.0": ("run.pt", lambda path, x: torch.save({"a": [x], "name": "r"}, path)),
    "rows/0": ("rows.pt", lambda path, x: torch.save(x.tolist(), path)),
    "store": ("store", lambda path, x: zarr.create_array(path, data=x)),
    "zzz.safetensors/layers.0.weight": (
        "zzz.safetensors",
        lambda path, x: save_file({"layers.0.weight": x}, path),
    ),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_a_negated_tensor_fails_wherever_it_lies(tmp_path, name):
    file, save = EXTRAS[name]
    for side, sign in (("a", 1), ("same", 1), ("negated", -1)):
        (path := checkpoint(tmp_path / side) / file).parent.mkdir(parents=True, exist_ok=True)
        save(path, sign * HEAD)
    assert tracediff.compare(tmp_path / "a", tmp_path / "same").passed
    assert (
        tracediff.compare(tmp_path / "a", tmp_path / "negated").first_divergence.reference == name
    )
    assert tracediff.compare(tmp_path / "a", checkpoint(tmp_path / "bare")).verdict == "fail"


@pytest.mark.parametrize(("signs", "name"), [((-1, 1), "x"), ((1, -1), "x/")])
def test_a_zarr_array_does_not_displace_a_file_of_its_name(tmp_path, signs, name):
    for side, (in_file, in_store) in (("a", (1, 1)), ("b", signs)):
        zarr.create_array(tmp_path / side / "x", data=in_store * HEAD)
        np.save(tmp_path / side / "x.npy", in_file * HEAD)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").first_divergence.reference == name


@pytest.mark.parametrize(
    ("words", "verdict"), [([b"cat", b"bird"], "pass"), (["cat", "birds"], "fail")]
)
def test_text_is_compared_whatever_its_encoding_and_width(tmp_path, words, verdict):
    np.savez(tmp_path / "a.npz", ids=np.arange(3), predictions=np.array(["cat", "bird"], "U9"))
    np.savez(tmp_path / "b.npz", ids=np.arange(3), predictions=np.array(words))
    assert tracediff.compare(tmp_path / "a.npz", tmp_path / "b.npz").verdict == verdict


UNREADABLE = {
    "logits.pkl": pickle.dumps,
    "scores.pkl": lambda x: pickle.dumps(x[0, :2].tolist()),
    "onnx/model.onnx": lambda x: x.tobytes(),
    "raw.bin": lambda x: x.tobytes(),
    "cut.npy": lambda x: b"\x93NUMPY" + x.tobytes(),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_read_is_named_unless_its_bytes_agree(tmp_path, name):
    a, same, other, bare = (checkpoint(tmp_path / side) for side in ("a", "b", "c", "d"))
    for folder, sign in ((a, 1), (same, 1), (other, -1)):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(UNREADABLE[name](sign * HEAD))
    for reference in (a, archived(a, tmp_path / "a.zip")):
        assert f"the same byte for byte: {name}" in run("compare", reference, same)
        for sides in ((reference, other), (reference, bare), (bare, reference)):
            assert f"INCONCLUSIVE  {name} was not compared" in run("compare", *sides, status=2)
    assert "matches no tensor" not in run("compare", a, other, "--tol", f"all:{name}:ignore")


def test_a_difference_still_fails_beside_a_file_that_cannot_be_read(tmp_path):
    for side, sign in (("a", 1), ("b", -1)):
        np.save(checkpoint(tmp_path / side) / "logits.npy", sign * HEAD)
    (tmp_path / "a" / "tf_model.h5").write_bytes(b"\x89HDF")
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == "fail"


def test_two_empty_files_do_not_agree(tmp_path):
    for side in "ab":
        (checkpoint(tmp_path / side) / "logits.npy").touch()
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == "inconclusive"


def test_files_with_no_tensors_are_no_tensor_files(tmp_path):
    for side in "ab":
        settings = Trainer(output_dir=side, betas=(0.9, 0.999), loss=np.float64(ord(side)))
        torch.save(settings, checkpoint(tmp_path / side) / "training_args.bin")
        (tmp_path / side / "args.pkl").write_bytes(pickle.dumps(Namespace(name=side, seed=1)))
        (tmp_path / side / "loop").symlink_to(tmp_path / side)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed
    with pytest.raises(TracediffError, match="holds no tensor"):
        tracediff.open(tmp_path / "a" / "training_args.bin")


@pytest.mark.parametrize(("sign", "verdict"), [(1, "pass"), (-1, "fail")])
def test_a_second_format_is_compared_too_on_either_side(tmp_path, sign, verdict):
    one, both = checkpoint(tmp_path / "one"), checkpoint(tmp_path / "both")
    weights = as_torch(WEIGHTS | {"layers.1.weight": sign * WEIGHTS["layers.1.weight"]})
    torch.save(weights | {"tied.weight": weights["layers.0.weight"]}, both / "pytorch_model.bin")
    assert tracediff.compare(one, both).verdict == verdict
    assert tracediff.compare(both, one).verdict == verdict
    assert tracediff.compare(both, both).passed


@pytest.mark.parametrize("is_zip", [True, False])
def test_what_torch_saved_is_read_bit_for_bit(tmp_path, is_zip):
    saved = {
        "model": {"w": torch.nn.Parameter(torch.tensor(HEAD).T.bfloat16())},
        "sparse": torch.eye(2).to_sparse(),
        "counts": np.arange(3),
        "args": Namespace(name="run"),
        "step": 7,
    }
    torch.save(saved, tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zip)
    read = {entry.name: entry.read() for entry in tracediff.open(tmp_path / "last.ckpt")}
    assert read.pop("model.w").astype(np.float32).tolist() == saved["model"]["w"].tolist()
    assert {name: array.tolist() for name, array in read.items()} == {
        "sparse": [[1, 0], [0, 1]],
        "counts": [0, 1, 2],
        "step": 7,
    }


def test_a_state_dict_pairs_with_its_safetensors(tmp_path):
    torch.save(as_torch(WEIGHTS), tmp_path / "model.pt")
    tracediff.assert_close(tmp_path / "model.pt", checkpoint(tmp_path / "converted"))


def test_no_code_in_a_saved_file_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"w": torch.ones(2), "x": Payload()}, tmp_path / "model.pt")
    with pytest.raises(TracediffError, match=r"holds objects \(.*open.*state_dict"):
        tracediff.open(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_without_torch_the_error_says_what_to_install(tmp_path):
    torch.save(as_torch(WEIGHTS), checkpoint(tmp_path / "a") / "pytorch_model.bin")
    checkpoint(tmp_path / "b")
    program = "import sys; sys.modules['torch'] = None; from tracediff.cli import main; main()"
    for reference in ("a", "a/pytorch_model.bin"):
        command = [sys.executable, "-c", program, "compare", reference, "b"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2
        assert "pip install 'tracediff-ml[torch]'" in done.stdout + done.stderr
