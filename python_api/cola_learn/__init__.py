"""Tasks, data sets, estimators and the command, on top of cola_kernels."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cola_learn.estimators.classifier import SequenceClassifier
    from cola_learn.estimators.forecaster import Forecaster
    from cola_learn.estimators.regressor import SequenceRegressor
    from cola_learn.estimators.resonator_net import ResonatorNet
    from cola_learn.slp.classifier import SLPClassifier

__all__ = ["Forecaster", "ResonatorNet", "SLPClassifier", "SequenceClassifier", "SequenceRegressor"]

# Imported on first use, since only they need scikit-learn.
_ESTIMATORS = {
    "Forecaster": "cola_learn.estimators.forecaster",
    "ResonatorNet": "cola_learn.estimators.resonator_net",
    "SLPClassifier": "cola_learn.slp.classifier",
    "SequenceClassifier": "cola_learn.estimators.classifier",
    "SequenceRegressor": "cola_learn.estimators.regressor",
}


def __getattr__(name: str) -> Any:
    if name not in _ESTIMATORS:
        raise AttributeError(f"module 'cola_learn' has no attribute {name!r}")
    if name != "ResonatorNet" and find_spec("sklearn") is None:
        raise ModuleNotFoundError(f"cola_learn.{name} needs scikit-learn: pip install 'cola-kernels[learn]'")
    return getattr(import_module(_ESTIMATORS[name]), name)
