"""A Forecaster that fits in a moment, and a pretrained model that loads in one."""

import torch

from dpr import Forecaster
from tests.hosts import zoo

QUICK = {"model": "dprnet", "horizon": 6, "lookback": 24, "epochs": 1, "model_options": {"d_model": 16}}
LINEAR = {"model": "dlinear", "model_options": {}}


def fit(frame, **options):
    return Forecaster(**QUICK | options).fit(frame, progress=False)


def save_tiny_chronos(name, folder, seed=0):
    """A random Chronos-"Bolt" or Chronos-"2", which reads up to 512 steps and forecasts 8."""
    config = {"context_length": 512, "input_patch_size": 4, "input_patch_stride": 4, "use_reg_token": True}
    config |= {"quantiles": [n / 10 for n in range(1, 10)]}
    config |= (
        {"prediction_length": 8} if name == "Bolt" else {"output_patch_size": 4, "max_output_patches": 2}
    )
    torch.manual_seed(seed)
    pipeline = "ChronosBoltPipeline" if name == "Bolt" else "Chronos2Pipeline"
    model = zoo.chronos(name, chronos_config=config, chronos_pipeline_class=pipeline).model
    with torch.no_grad():  # so that its quantiles rise, as a trained model's do
        head = model.output_patch_embedding
        head.output_layer.weight *= 0.1
        head.residual_layer.weight *= 0.1
        head.residual_layer.bias.view(9, -1).copy_(torch.linspace(-2, 3, 9).exp()[:, None].log1p() * 3 - 3)
    model.save_pretrained(folder)
    return folder
