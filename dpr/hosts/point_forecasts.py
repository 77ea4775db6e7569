"""Whether a library's model makes a point forecast, which the loss that it is trained on decides.

A model that is trained for one quantile has an output of the same shape. Correcting that by its squared error
would turn the quantile into the mean, so the losses that are known to be safe are listed, and no others pass.
"""

from typing import Any

from torch import nn

from dpr.hosts.module_paths import class_keys

_NEURALFORECAST = ("MAE", "MSE", "RMSE", "MAPE", "SMAPE", "MASE", "relMSE", "HuberLoss", "TukeyLoss", "FreDF")
_TTM = ("mse", "mae", "huber", None)


def check_point_forecast(model: nn.Module) -> None:
    for module in model.modules():
        if problem := _problem(module):
            raise ValueError(f"this {type(module).__name__} {problem}, but PCR corrects a point forecast")


def _problem(module: Any) -> str:
    classes = class_keys(module)
    if ("neuralforecast", "BaseModel") in classes:
        known = [("neuralforecast", name) for name in _NEURALFORECAST]
        if set(class_keys(module.loss)).isdisjoint(known):
            return _other_loss(type(module.loss).__name__, _NEURALFORECAST)
    if ("transformers", "PreTrainedModel") in classes and getattr(module, "distribution_output", None):
        return "predicts a distribution"
    if ("tsfm_public", "TinyTimeMixerForPrediction") in classes:
        has_median = module.config.multi_quantile_head  # which is trained on a loss of its own
        if not has_median and module.config.loss not in _TTM:
            return _other_loss(module.config.loss, _TTM)
    return ""


def _other_loss(loss: str, known: tuple[str | None, ...]) -> str:
    names = ", ".join(filter(None, known))
    return f"predicts a distribution or a quantile (its loss is {loss}, and not one of {names})"
