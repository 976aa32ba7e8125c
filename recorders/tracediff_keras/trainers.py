"""Records what `evaluate` and `predict` return."""

from collections.abc import Callable
from typing import Any

import keras

from tracediff.recorder import Session


def hook_trainers(session: Session, trainer: type) -> None:
    def evaluated(original: Callable[..., Any], callbacks: Any, logs: Any = None) -> Any:
        metrics = dict(logs or {})
        losses = {key: metrics.pop(key) for key in list(metrics) if key.endswith("loss")}
        session.results.summed_up(losses)
        session.results.summed_up(metrics, may_count=True)
        return original(callbacks, logs)

    def predict(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        # Otherwise it is only the model's outputs again.
        if type(model).predict_step is not keras.Model.predict_step:
            session.results.summed_up({"predictions": result})
        return result

    def measure(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with session.unobserved:  # A metric's running sums are no results.
            return original(*args, **kwargs)

    session.patches.wrap(keras.callbacks.CallbackList, "on_test_end", evaluated)
    session.patches.wrap(trainer, "predict", predict)
    session.patches.wrap(trainer, "compute_metrics", measure)
    session.patches.wrap(keras.metrics.Mean, "update_state", measure)
