import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest

import tracediff
from tests.golden.commands import run
from tests.trace.building import assert_same_bits, flip_bit
from tracediff.errors import TracediffError
from tracediff.trace.foreign.keys import stages_of
from tracediff.trace.model import Role

ARRAYS = {
    "logits": np.arange(6, dtype=np.float32).reshape(2, 3),
    "loss": np.array(-0.0),
    "layers/0.mask": np.array([True, False]),
    "fortran": np.asfortranarray(np.arange(12).reshape(3, 4)),
    "empty": np.zeros((0, 2), np.complex64),
    "large": np.arange(70_000, dtype=np.int32),
}


def contents(path):
    return {entry.name: entry.read() for entry in tracediff.open(path)}


def save_folder(folder, **arrays):
    for name, array in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{name}.npy", array)


@pytest.fixture(params=[np.savez, np.savez_compressed, save_folder])
def save(request, tmp_path):
    def save(**arrays):
        path = tmp_path / ("dump" if request.param is save_folder else "dump.npz")
        request.param(path, **arrays)
        return path

    return save


def test_arrays_are_read_bit_for_bit(save):
    path = save(**ARRAYS)
    trace, read = tracediff.open(path), contents(path)
    assert trace.complete
    assert {(entry.role, entry.step) for entry in trace} == {(Role.NAMED, 0)}
    assert read.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        assert_same_bits(read[name], array)


def test_big_endian_arrays_come_in_the_machines_order(save):
    read = contents(save(x=np.array([1, 2**63], ">u8")))
    assert_same_bits(read["x"], np.array([1, 2**63], np.uint64))


@pytest.mark.parametrize("name", ["a.npy", "OTHER.NPY"])
def test_a_single_file_has_a_fixed_name_so_that_any_two_pair(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        np.save(file, np.ones(2))
    assert list(contents(tmp_path / name)) == ["array"]


def test_a_folder_holds_its_archives_too_but_not_macos_twins(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(1))
    np.savez(tmp_path / "step1.npz", b=np.ones(1))
    (tmp_path / "._a.npy").write_bytes(b"\0\5")
    assert list(contents(tmp_path)) == ["a", "step1/b"]


def test_other_members_of_an_archive_are_passed_over(tmp_path):
    np.savez(tmp_path / "d.npz", a=np.ones(1))
    with zipfile.ZipFile(tmp_path / "d.npz", "a") as archive:
        archive.writestr("README.txt", "hello")
        archive.writestr("__MACOSX/._a.npy", "\0\5")
    assert list(contents(tmp_path / "d.npz")) == ["a"]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{"a": 1}]), r"('x' in |x\.npy).* is pickled.*np.savez"),
        (np.ones(2, ml_dtypes.bfloat16), r"('x' in |x\.npy).* has the type V2.*safetensors"),
        (np.ones(2, ml_dtypes.float8_e4m3fn), "has the type V1"),
        (np.ones(2, ml_dtypes.float8_e5m2), "has the type [fV]1: NumPy saved its bytes"),
        (np.ones(2, [("a", "f4")]), "is a structured array"),
    ],
)
def test_what_cannot_be_read_without_guessing_is_refused(save, array, message):
    assert re.search(message, run("verify", save(x=array), status=2))


@pytest.mark.parametrize("name", ["model.pt", "MODEL.PTH", "d.pkl", "d.npy", "f/pytorch_model.bin"])
def test_plain_pickles_are_refused(tmp_path, name):
    (tmp_path / "f").mkdir()
    (tmp_path / name).write_bytes(pickle.dumps([1]))
    assert re.search(
        "is pickled.*savez", run("verify", tmp_path / name.partition("/")[0], status=2)
    )


def test_a_torch_archive_under_another_name_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("d/version", "3")
        archive.writestr("d/data.pkl", pickle.dumps([1]))
    with pytest.raises(TracediffError, match="is pickled"):
        tracediff.open(tmp_path / "d.npz")


def test_a_file_cut_anywhere_is_refused(save):
    path = save(x=np.arange(4.0))
    file = path / "x.npy" if path.is_dir() else path
    whole = file.read_bytes()
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        assert re.search("cannot read .*Copy or save it again", run("verify", path, status=2))


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive_is_an_error_or_changes_nothing(tmp_path, savez):
    path = tmp_path / "d.npz"
    savez(path, x=np.arange(4.0), y=np.ones(1))
    for position in range(path.stat().st_size):
        flip_bit(path, position)
        try:
            read = {name: array.tolist() for name, array in contents(path).items()}
        except TracediffError:
            read = None
        assert read in (None, {"x": [0, 1, 2, 3], "y": [1]}), position
        flip_bit(path, position)


def test_a_large_member_of_an_archive_is_checked_to_its_end(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros(50_000))
    flip_bit(tmp_path / "d.npz", 300_000)
    with pytest.raises(TracediffError, match=r"cannot read 'x' in .*CRC"):
        contents(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        ("inputs", "input_ids attention_mask labels inputs/x input"),
        ("parameters", "parameters parameters/time_step fc.weight params/Dense_0/kernel"),
        ("parameters", "layer.0.output.dense.bias input_layernorm.weight bn.running_var"),
        ("activations", "hidden_states layer0 input_layernorm attn_weights mlp.output gloss"),
        ("activations", "activations/fc.bias_add upgrade"),
        ("logits", "logits Logits output step0/logits"),
        ("loss", "loss history train_loss"),
        ("gradients", "gradients gradients/fc.weight fc.weight.grad grad_fc"),
        ("optimizer", "exp_avg exp_avg_sq optimizer_steps exp_avg/fc.weight parameters/w/exp_avg"),
        ("updates", "updates/fc.weight"),
    ],
)
def test_stages_are_inferred_from_keys(stage, keys):
    found = {key: stages_of([key], checkpoint=False)[0] for key in keys.split()}
    assert found == dict.fromkeys(keys.split(), stage)


def test_a_key_that_says_nothing_follows_its_neighbours(save):
    trace = tracediff.open(save(**dict.fromkeys(["A_log", "fc.weight", "fc.bias"], np.ones(1))))
    assert {entry.stage for entry in trace} == {"parameters"}
    assert stages_of(["A_log", "logits"], checkpoint=False) == ["activations", "logits"]
