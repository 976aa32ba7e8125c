"""A fault shows however its result leaves the program, and nothing else fails."""

import csv
import json
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import tracediff
from benchmarks.ports.in_process import checked
from tests.golden.commands import run
from tests.results.programs import classifier, compared, recorded, results
from tracediff.capture import sketches


def scores(is_wrong):
    model, x = classifier()
    return np.tanh(model(x).numpy() * (2 if is_wrong else 1))


@dataclass
class Outcome:
    _values: np.ndarray


def held(is_wrong, _):
    values = scores(is_wrong)
    assert np.isfinite(values).all()


def in_an_object(is_wrong, _):
    _outcome = {"first": Outcome(scores(is_wrong))}


def as_records(is_wrong, _):
    _rows = [{"id": n, "top": float(row.max())} for n, row in enumerate(scores(is_wrong))]


def printed(is_wrong, _):
    print(scores(is_wrong))


def in_npy(is_wrong, folder):
    np.save(folder / "scores.npy", scores(is_wrong))


def in_npz(is_wrong, folder):
    np.savez(folder / "all.npz", scores=scores(is_wrong))


def in_safetensors(is_wrong, folder):
    save_file({"scores": scores(is_wrong)}, folder / "all.safetensors")


def in_a_pickle(is_wrong, folder):
    with (folder / "all.pkl").open("wb") as file:
        pickle.dump([scores(is_wrong)], file)


def in_json(is_wrong, folder):
    (folder / "all.json").write_text(json.dumps({"scores": scores(is_wrong).tolist()}))


def in_csv(is_wrong, folder):
    with (folder / "all.csv").open("w") as file:
        csv.writer(file).writerows([list("abcdef"), *scores(is_wrong).round(3)])


def in_a_folder_that_goes(is_wrong, _):
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/all.txt", scores(is_wrong))


@pytest.mark.parametrize(
    "main",
    [
        *(held, in_an_object, as_records, printed, in_npy, in_npz, in_safetensors),
        *(in_a_pickle, in_json, in_csv, in_a_folder_that_goes),
    ],
)
def test_a_wrong_array_fails(tmp_path, main):
    reference = recorded(tmp_path / "a", main, False, tmp_path)
    assert tracediff.compare(reference, recorded(tmp_path / "b", main, False, tmp_path)).passed
    report = tracediff.compare(reference, recorded(tmp_path / "c", main, True, tmp_path))
    assert report.first_divergence.stage == "results"


def as_a_metric(is_wrong, _):
    started = time.perf_counter()
    print(f"mean {scores(is_wrong).max():.4f} after {time.perf_counter() - started:.1f} s")


def as_labels(is_wrong, _):
    print([["cat", "dog", "cow", "hen", "owl", "fox"][n - is_wrong] for n in scores(0).argmax(1)])


def as_a_log(is_wrong, _):
    logger = logging.Logger("evaluation")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.info("mean %.4f", np.abs(scores(is_wrong)).mean())


def as_bytes(is_wrong, folder):
    (folder / "picture.raw").write_bytes((scores(is_wrong) * 100).astype(np.int8).tobytes())


@pytest.mark.slow
@pytest.mark.parametrize("main", [as_a_metric, as_labels, as_a_log, as_bytes])
def test_wrong_text_is_said_and_fails_once_it_is_shown_to_follow_from_the_model(tmp_path, main):
    report = compared(tmp_path, (main, False, tmp_path), (main, True, tmp_path))
    assert report.passed
    assert "which may not follow from the model" in str(report)
    programs = (partial(main, is_wrong, tmp_path) for is_wrong in (False, True))
    found = checked(*programs, tmp_path / "check")
    assert (found.verdict, found.experiments[-1].name) == ("fail", "text")


def chatty(size, pause):
    started = time.perf_counter()
    model, x = classifier()
    total, outputs, latencies = 0.0, [], []
    for batch in x.split(size):
        logits = model(batch).numpy()
        total += float(np.square(logits).mean())
        outputs.append(logits)
        latencies.append(time.perf_counter() - started)
    time.sleep(pause)
    mean = total / len(outputs)
    print(f"batches {len(outputs)}, mean {mean:.3f}, in {time.perf_counter() - started:.1f} s")
    print("the last", logits[0])


@pytest.mark.slow
def test_timings_counts_and_sums_over_other_batches_fail_nothing(tmp_path):
    found = checked(partial(chatty, 8, 0.3), partial(chatty, 3, 0), tmp_path)
    assert [(x.name, x.verdict) for x in found.experiments] == [
        ("first runs", "pass"),
        ("text", "pass"),
    ]
    assert not found.unproven


def test_fewer_digits_pass_and_a_fault_in_them_does_not(tmp_path):
    def main(digits, is_wrong):
        print("scores", scores(is_wrong)[0].astype(float).round(digits).tolist())

    assert compared(tmp_path / "right", (main, 6, False), (main, 2, False)).passed
    assert compared(tmp_path / "wrong", (main, 6, False), (main, 2, True)).verdict == "fail"


def test_a_variable_is_not_judged_by_its_name(tmp_path):
    def main(sign):
        model, x = classifier()
        brand_prior, now = np.linspace(0, 1, 6), np.arange(6)
        _forecast = model(x).numpy() + sign * brand_prior * now

    assert compared(tmp_path, (main, 1), (main, -1)).first_divergence.candidate == "_forecast"


def test_data_is_no_result(tmp_path):
    def main():
        model, x = classifier()
        lengths = x.numpy().sum(1)
        np.save(tmp_path / "lengths.npy", lengths)
        _predictions = model(x).argmax(1)
        np.save(tmp_path / "again.npy", lengths)
        print(lengths)

    assert set(results(recorded(tmp_path / "a", main))) == {"_predictions"}


def test_no_text_is_kept(tmp_path):
    def main():
        model, x = classifier()
        secret = "swordfish" + "sk4f9a8b7c6d5e"
        found = {secret: model(x).numpy().max(), "note": secret}
        print(secret, found)
        (tmp_path / f"{secret}.txt").write_text(f"{secret} {found[secret]}")

    path = recorded(tmp_path / "a", main)
    assert len(results(path)) > 3
    stored = b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())
    assert b"swordfish" not in stored
    assert b"4f9a8b" not in stored


def test_a_file_keeps_only_what_was_saved_last(tmp_path):
    def main(first):
        for is_wrong in (first, False):
            np.save(tmp_path / "scores.npy", scores(is_wrong))

    main_results = results(recorded(tmp_path / "a", main, True))
    np.testing.assert_array_equal(main_results["scores.npy"].read(), scores(False))


def test_a_key_that_the_same_code_leaves_out_fails(tmp_path):
    def main(count):
        model, x = classifier()
        model(x)
        torch.save(dict([*model.state_dict().items()][:count]), tmp_path / "model.pt")

    assert "does not save model.pt:2.bias" in str(compared(tmp_path, (main, 4), (main, 3)))


def test_a_result_past_the_cap_is_sketched_and_still_judged(tmp_path, monkeypatch):
    def main(temperature):
        model, x = classifier()
        embedding = model(x.repeat(8, 1))
        _similarity = embedding @ embedding.T / temperature
        model(x)

    monkeypatch.setattr(sketches, "_LARGEST_RESULT", 0)
    report = compared(tmp_path, (main, 1.0), (main, 1.01))
    assert report.first_divergence.candidate == "_similarity"
    assert any(tensor["estimated"] for tensor in report.to_dict()["tensors"])


def test_a_wrong_gradient_of_an_input_fails(tmp_path):
    def main(factor):
        model, x = classifier()
        x.requires_grad_().register_hook(lambda gradient: factor * gradient)
        model(x).sum().backward()

    assert compared(tmp_path, (main, 1), (main, -1)).first_divergence.candidate == "x.grad"


def test_an_input_that_only_the_candidate_overwrites_fails(tmp_path):
    def main(in_place):
        kernel = tracediff.kernel(lambda x: (x.neg_() if in_place else -x).exp(), name="decay")
        kernel(classifier()[1])

    assert compared(tmp_path, (main, False), (main, True)).verdict == "fail"
    assert tracediff.compare(tmp_path / "b", tmp_path / "a").verdict == "fail"


def test_a_weight_that_is_changed_after_its_last_use_is_compared(tmp_path):
    def main(scale):
        model, x = classifier()
        model(x)
        model[0].weight.data += scale

    assert compared(tmp_path / "right", (main, 0.25), (main, 0.25)).passed
    assert compared(tmp_path / "wrong", (main, 0.25), (main, 1)).first_divergence.stage == "updates"


def test_a_mask_that_only_selects_is_no_padding(tmp_path):
    class Prefix(nn.Linear):
        def forward(self, x, mask, gain):
            hidden = super().forward(x)
            return torch.where(mask[..., None], hidden, hidden * gain)

    def main(gain):
        torch.manual_seed(0)
        Prefix(8, 8)(torch.randn(2, 10, 8), torch.arange(10) < torch.tensor([[4], [6]]), gain)

    assert compared(tmp_path, (main, 2.0), (main, 3.0)).first_divergence.stage == "logits"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_model_that_runs_in_a_child_is_open(tmp_path):
    def main():
        model, x = classifier()
        model(x[:1])
        child = multiprocessing.get_context("fork").Process(target=model[0], args=[x[:2]])
        child.start()
        child.join()

    report = compared(tmp_path, [main], [main])
    assert report.verdict == "inconclusive"
    assert "runs its model in a child process" in str(report)


CHILDREN = {
    "torch": ("import torch; torch.nn.Linear(2, 2)(torch.ones(2))", "inconclusive"),
    "mlx": ("import mlx.core as mx, mlx.nn as nn; nn.Linear(2, 2)(mx.ones(2))", "inconclusive"),
    "a loader": ("import torch; torch.nn.Linear(2, 2); torch.nn.ReLU()(torch.ones(2))", "pass"),
    "no framework": ("import sys; assert 'numpy' not in sys.modules", "pass"),
}


@pytest.mark.parametrize(("code", "verdict"), CHILDREN.values(), ids=CHILDREN)
def test_a_model_that_runs_in_a_new_interpreter_is_open(tmp_path, code, verdict):
    def main(spawns):
        model, x = classifier()
        model(x[:1])
        if spawns:
            subprocess.run([sys.executable, "-c", code], check=True)

    assert compared(tmp_path, [main, False], [main, True]).verdict == verdict


def test_a_child_still_runs_the_users_own_startup_file(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before, (model, x) = dict(os.environ), classifier()
    with tracediff.record(tmp_path / "trace"):
        model(x)
        done = subprocess.run([sys.executable, "-c", "pass"], capture_output=True, text=True)
    assert (done.stdout, done.stderr, dict(os.environ)) == ("mine\n", "", before)


def test_a_pass_says_that_a_sketch_keeps_no_results(tmp_path):
    trace = recorded(tmp_path / "a", held, False, tmp_path)
    run("archive", trace, "--sketch", tmp_path / "a.zip")
    assert "no result was compared" in str(tracediff.compare(tmp_path / "a.zip", trace))


def test_the_programs_own_files_and_streams_are_as_they_were(tmp_path):
    class Reader:
        opener = open

    real = open
    with tracediff.record(tmp_path / "a"):
        scores(False)
        Reader.opener = open
        with Reader().opener(tmp_path / "text", "w") as file:
            file.write("kept")
    assert open is real
    assert "write" not in vars(sys.stdout)
    assert Path(tmp_path / "text").read_text() == "kept"


def test_two_files_of_one_name_are_both_kept(tmp_path):
    def main(is_wrong):
        for folder, own in (("best", is_wrong), ("last", False)):
            (tmp_path / folder).mkdir(exist_ok=True)
            np.save(tmp_path / folder / "scores.npy", scores(own))

    assert compared(tmp_path, (main, False), (main, True)).verdict == "fail"
    assert set(results(tmp_path / "a")) == {"scores.npy", "last/scores.npy"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_program_may_end_with_anything(tmp_path):
    def main():
        model, x = classifier()
        y = model(x)
        given_away = jnp.asarray(y.numpy()) + 1
        given_away.delete()
        loop = [y.mean()]
        loop.append(loop)
        _odd = [
            given_away,
            y.to_sparse(),
            y.to("meta"),
            y.to(torch.complex64),
            torch.nested.nested_tensor([y[0], y[1, :2]]),
            np.ma.masked_less(y.numpy(), 0),
            np.array(["2020"], "datetime64"),
            np.zeros(2, [("a", int)]),
            jax.random.key(0),
            {1 << 80, "text"},
            [1 << 80, 2],
            [[], [[1.0]], 2],
            loop,
            iter(y),
        ]
        _scores = y.tanh()
        print("\ud800".encode(errors="replace"), "1e999 -.5e-3 [[1, 2", y[0, 0], "9" * 5000)

    report = compared(tmp_path, [main], [main])
    assert report.passed
    assert "_scores" in results(tmp_path / "a")
