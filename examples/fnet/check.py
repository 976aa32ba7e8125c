"""FNet in Flax against transformers': a conversion fault that a check of the logits passes."""

import numpy as np
import torch
from fnet_flax import FNet, converted
from transformers import FNetConfig, FNetForPreTraining

import tracediff

torch.manual_seed(0)
config = FNetConfig(vocab_size=200, hidden_size=32, intermediate_size=128, num_hidden_layers=2)
reference = FNetForPreTraining(config).eval()
ids = np.random.default_rng(0).integers(4, 200, (2, 16))

with tracediff.record("traces/fnet/torch", force=True), torch.no_grad():
    expected = reference(torch.tensor(ids))

with tracediff.record("traces/fnet/flax", force=True):
    FNet(config).apply(converted(reference), ids)
tracediff.assert_close("traces/fnet/torch", "traces/fnet/flax")
print("The correct port passes, with both heads paired.\n")

# The fault: the pooler's weight is square, so nothing complains when it is not transposed.
weights = converted(reference)
weights["params"]["pool"]["kernel"] = weights["params"]["pool"]["kernel"].T
with tracediff.record("traces/fnet/flax-bug", force=True):
    results = FNet(config).apply(weights, ids)

np.testing.assert_allclose(results["masked_tokens"], expected.prediction_logits, atol=0.1)
np.testing.assert_allclose(results["next_sentence"], expected.seq_relationship_logits, atol=0.1)
print("With the fault, atol=0.1 passes on both heads. tracediff says:\n")
report = tracediff.compare("traces/fnet/torch", "traces/fnet/flax-bug")
print(report)
raise SystemExit(report.passed)
