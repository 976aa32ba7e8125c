"""Small PyTorch models as ONNX files, and their traces."""

import warnings

import onnxruntime as ort
import torch

import tracediff
from tracediff.pipeline import result_of


def export(path, model, *args, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), args, path, dynamo=dynamo, verbose=False, **options)
    return path


def start(model, level=ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    # Without VNNI, x86's fast int8 product saturates, and the file then really is wrong.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return ort.InferenceSession(model, options)


def feeds(session, *args):
    return {given.name: x.numpy() for given, x in zip(session.get_inputs(), args, strict=True)}


def run_file(trace, model, *args, **options):
    with tracediff.record(trace):
        session = start(model, **options)
        session.run(None, feeds(session, *args))
    return trace


def rulings(reference, candidate):
    """By the reference's name for each tensor."""
    judgement = result_of(reference, [candidate]).worst.judgement
    return {ruling.entry.label: ruling for ruling in judgement.rulings}
