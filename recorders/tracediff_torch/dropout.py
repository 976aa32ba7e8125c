"""`--no-dropout`: makes every dropout the identity, and leaves training mode as it is."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional

from tracediff.capture.session import Session

_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)
_DROPOUT_P_POSITION = 4


def disable_dropout(session: Session) -> None:
    for name in _DROPOUTS:
        session.patches.wrap(functional, name, lambda _, input, *args, **kwargs: input)
    session.patches.wrap(functional, "scaled_dot_product_attention", _attention)
    for recurrent in (nn.RNN, nn.LSTM, nn.GRU):
        session.patches.wrap(recurrent, "forward", _recurrent)


def _attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("dropout_p", None)
    return original(*(0.0 if i == _DROPOUT_P_POSITION else a for i, a in enumerate(args)), **kwargs)


def _recurrent(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    rate, module.dropout = module.dropout, 0.0
    try:
        return original(module, *args, **kwargs)
    finally:
        module.dropout = rate
