"""`--no-dropout`: makes every dropout the identity, and leaves training mode as it is."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tracediff.recorder import Session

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
        session.patches.wrap(functional, name, partial(_dropout, session))
    session.patches.wrap(functional, "scaled_dot_product_attention", partial(_attention, session))
    for recurrent in (nn.RNN, nn.LSTM, nn.GRU):
        session.patches.wrap(recurrent, "forward", _recurrent)


def _dropout(
    session: Session, original: Callable[..., Any], input: Any, *args: Any, **kwargs: Any
) -> Any:
    if not torch.compiler.is_compiling():
        given = inspect.signature(original).bind(input, *args, **kwargs)
        given.apply_defaults()
        _report(session, given.arguments["p"] if given.arguments["training"] else 0)
    return input


def _report(session: Session, rate: Any) -> None:
    """No value will show the rate that was in effect."""
    if rate and not torch.compiler.is_compiling():
        session.calls.add_settings(dropout_in_effect=float(rate))


def _attention(session: Session, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_positional = len(args) > _DROPOUT_P_POSITION
    _report(session, args[_DROPOUT_P_POSITION] if is_positional else kwargs.pop("dropout_p", 0))
    return original(*(0.0 if i == _DROPOUT_P_POSITION else a for i, a in enumerate(args)), **kwargs)


def _recurrent(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    rate, module.dropout = module.dropout, 0.0
    try:
        return original(module, *args, **kwargs)
    finally:
        module.dropout = rate
