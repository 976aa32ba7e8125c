"""The PyTorch script on an NVIDIA GPU, with its products in TF32."""

import runpy
from pathlib import Path

import torch

torch.set_default_device("cuda")
torch.set_float32_matmul_precision("high")
runpy.run_path(str(Path(__file__).with_name("in_torch.py")))
