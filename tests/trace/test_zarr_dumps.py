import json

import numpy as np
import pytest
import zarr

import tracediff
from tests.trace.building import assert_same_bits
from tracediff.errors import TracediffError

ARRAYS = {
    "gradients/fc.weight": np.arange(12, dtype=np.float32).reshape(3, 4),
    "logits": np.arange(1, 6),
    "loss": np.array(0.5),
}
METADATA = {2: ".zarray", 3: "zarr.json"}


@pytest.fixture(params=[2, 3])
def group(request, tmp_path):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=request.param)
    for name, array in ARRAYS.items():
        group.create_array(name, data=array, chunks=(2,) * array.ndim)
    return group


def metadata_file(group, name):
    return group.store.root / name / METADATA[group.metadata.zarr_format]


def test_nested_compressed_arrays_are_read_and_stray_files_are_not(group, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "gradients" / "up").symlink_to(tmp_path)
    trace = tracediff.open(tmp_path)
    assert [entry.stage for entry in trace] == ["gradients", "logits", "loss"]
    for entry in trace:
        assert_same_bits(entry.read(), ARRAYS[entry.name])


def test_a_single_array_opens(group, tmp_path):
    [entry] = tracediff.open(tmp_path / "logits")
    assert (entry.name, entry.read().tolist()) == ("array", [1, 2, 3, 4, 5])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_stale_consolidated_metadata_hides_nothing(group, tmp_path):
    zarr.consolidate_metadata(tmp_path)
    group.create_array("later", data=np.ones(1))
    assert {entry.name for entry in tracediff.open(tmp_path)} == {*ARRAYS, "later"}


def test_text_reads_as_numpy_s_does(group, tmp_path):
    group.create_array("words", shape=(1,), dtype=str)[0] = "a rün"
    np.save(tmp_path / "loose.npy", ["a rün"])
    read = {entry.name: entry.read().tolist() for entry in tracediff.open(tmp_path)}
    assert read["words"] == read["loose"]


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"node_type": "array", "shape": "x"}'])
def test_damaged_metadata_names_its_array(group, tmp_path, text):
    metadata_file(group, "logits").write_text(text)
    with pytest.raises(TracediffError, match=r"cannot read .*logits"):
        tracediff.open(tmp_path)


def test_a_cut_chunk_names_its_array(group, tmp_path):
    chunk = next((tmp_path / "logits").rglob("0"))
    chunk.write_bytes(chunk.read_bytes()[:5])
    with pytest.raises(TracediffError, match=r"cannot read .*logits"):
        tracediff.open(tmp_path).entries[1].read()


def test_pickle_as_a_codec_is_refused(group, tmp_path):
    file = metadata_file(group, "logits")
    about = json.loads(file.read_text())
    if "codecs" in about:
        about["codecs"].append({"name": "numcodecs.pickle"})
    else:
        about["filters"] = [{"id": "pickle"}]
    file.write_text(json.dumps(about))
    with pytest.raises(TracediffError, match=r"'logits' in .* is pickled"):
        tracediff.open(tmp_path)


def test_raw_bytes_are_refused(tmp_path):
    zarr.create_array(tmp_path, shape=(2,), dtype="V2", zarr_format=2)
    with pytest.raises(TracediffError, match="has the type V2"):
        tracediff.open(tmp_path)
