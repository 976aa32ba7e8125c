"""A model with two results."""

from typing import Any

from torch import nn


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(24, 64), nn.Linear(64, 12)

    def forward(self, x: Any) -> dict[str, Any]:
        features = self.body(x).tanh()
        return {"scores": self.head(features), "boxes": features[:, :4].sigmoid()}
