"""What users save, small and of every kind. format2/ was made at commit ad56985, and format3/ at f5beea7.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python PATH/TO/make.py PATH/TO/format2

They are never made again. A release that saves something new gets a folder of its own.
"""

import gzip
import io
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from dpr import DPR, PCR, DLinear, DPRNet, Forecaster, ITransformer, PatchTST, attach_dpr

L, H, C = 8, 2, 4
ENCODER = {"d_model": 4, "num_heads": 2, "num_layers": 1, "hidden": 4}
PATCHES = {"patch_length": 4, "stride": 4}
LAYER = {"num_patterns": 2, "context_dim": 2}
ROUTINGS = ("persistent", "global", "random", "input", "identity-input", "grouped")


def adapted(build, **options):
    model = build()
    attach_dpr(model, **LAYER, **options)
    return model


def corrected(build, **options):
    return PCR(build(), experts=2, rank=1, **options)


def steps():
    """A model of a user's own, [B, L, C] -> [B, H, C]."""
    return nn.Sequential(nn.Conv1d(L, H, 1), nn.Linear(C, C), nn.Linear(C, C))


BUILT_IN = {
    "dprnet": partial(DPRNet, L, H, C, d_model=4, **PATCHES, **LAYER),
    "dlinear": partial(DLinear, L, H, C, kernel_size=3),
    "patchtst": partial(PatchTST, L, H, C, **ENCODER, **PATCHES),
    "itransformer": partial(ITransformer, L, H, C, **ENCODER),
}
ADAPTERS = {
    "adapter on dprnet": partial(adapted, partial(DPRNet, L, H, C, d_model=4, use_dpr=False, **PATCHES)),
    "adapter on patchtst": partial(adapted, BUILT_IN["patchtst"]),
    "adapter on itransformer": partial(adapted, BUILT_IN["itransformer"]),
    "adapter on two heads": partial(adapted, steps, head=["1", "2"]),
    "adapter on transposed steps": partial(adapted, steps, head="0", layout="B d L"),
    "adapter on joined axes": partial(adapted, steps, head="2", layout="(B C) ... (d L)", d_model=2),
}
FITTED = {
    **{f"pcr, {routing}": partial(corrected, BUILT_IN["dlinear"], routing=routing) for routing in ROUTINGS},
    **{f"pcr on {name}": partial(corrected, BUILT_IN[name]) for name in ("dprnet", "itransformer")},
    "pcr on an adapter": partial(corrected, ADAPTERS["adapter on patchtst"]),
    "pcr on a named head": partial(corrected, steps, head="2", layout="B L d"),
    "pcr, joint": partial(corrected, BUILT_IN["dlinear"]),
}
ILL_CONDITIONED = "pcr on dprnet"
UNFITTED = {f"unfitted pcr, {name}": FITTED[f"pcr, {name}"] for name in ROUTINGS}
MODULES = {
    "layer": partial(DPR, C, **LAYER),
    "causal layer": partial(DPR, C, kernel_sizes=(2,), causal=True, top_k=1, **LAYER),
    **BUILT_IN,
    **ADAPTERS,
    **FITTED,
    **UNFITTED,
}

RUNS = {
    "dprnet": {"model": "dprnet", "model_options": {"d_model": 4, **PATCHES, **LAYER}},
    "adapter": {"model": "patchtst", "model_options": ENCODER | PATCHES, "adapter": LAYER},
    "itransformer": {"model": "itransformer", "model_options": ENCODER},
    "dlinear": {"model": "dlinear"},
}
TABLES = {"dprnet": "wide.csv", "adapter": "wide.csv", "itransformer": "bare.csv"}
TABLES |= {"dlinear": "long.csv", "pcr": "long.csv"}


def trained(name):
    """With random weights, since a fresh layer does nothing."""
    torch.manual_seed(0)
    module = MODULES[name]()
    for parameter in module.parameters():
        nn.init.normal_(parameter, mean=0.3, std=0.3)
    module.train()(torch.randn(8, L, C))  # moves the batch statistics
    if name in FITTED:
        windows = torch.randn(2, 256, L, C)
        targets = windows[:, :, -H:] * torch.tensor([1, -1, 2, -2])
        training, validation = ([pair] for pair in zip(windows, targets, strict=True))
        module.fit(training, validation, joint="joint" in name, epochs=2, learning_rate=1e-2)
        assert module.alpha > 0
    return module.eval()


def stand_ins():
    """What only a library's model holds, put on ours: a pickle of theirs needs their version."""
    from dpr.hosts import attachment, mixins, neuralforecast, scales, transformers

    found = {}
    for host in (neuralforecast, transformers):
        found[f"as in {host.__name__.rpartition('.')[2]}"] = model = trained("adapter on itransformer")
        mixins.mix_in(model, host.SavesDPR)
    found["after a decoder"] = model = trained("adapter on two heads")
    mixins.mix_out(model[1])
    mixins.mix_in(model[1], attachment.FollowedByDPR)
    found["with a reported scale"] = model = trained("pcr, persistent")
    model._tap._scale = scales.Reported()
    return found


def save_modules(folder):
    modules = {name: trained(name) for name in MODULES} | stand_ins()
    x = torch.randn(3, L, C)
    with torch.no_grad():
        outputs = {name: module(x) for name, module in modules.items()}
    states = {name: modules[name].state_dict() for name in MODULES}
    for name, content in {"modules": modules, "tensors": {"x": x, "states": states, "y": outputs}}.items():
        with gzip.GzipFile(folder / f"{name}.pt.gz", "wb", mtime=0) as file:
            torch.save(content, file)


def save_exact_output(folder):
    """In fp64, for a module whose terms cancel so far that its fp32 output depends on the CPU."""
    modules, tensors = (
        torch.load(io.BytesIO(gzip.decompress((folder / f"{name}.pt.gz").read_bytes())), weights_only=False)
        for name in ("modules", "tensors")
    )
    exact = modules[ILL_CONDITIONED].double()(tensors["x"].double())
    (folder / "exact.json").write_text(json.dumps(exact.tolist()) + "\n")


def save_runs(folder):
    days = pd.date_range("2021-03-01", periods=120, name="day")
    cycles = np.sin(np.arange(120)[:, None] * [0.9, 2.1]) * [5, 1] + [20, 0]
    wide = pd.DataFrame(cycles + np.random.default_rng(0).normal(0, 0.3, (120, 2)), days, ["a", "b"]).round(2)
    wide.iloc[30, 1] = np.nan
    wide.to_csv(folder / "wide.csv")
    wide.to_csv(folder / "bare.csv", index=False)
    wide.reset_index().melt("day", var_name="unique_id", value_name="y").to_csv(
        folder / "long.csv", index=False
    )

    runs = {
        name: Forecaster(H, L, epochs=3, **{"model": "dprnet"} | options).fit(
            folder / TABLES[name], progress=False
        )
        for name, options in RUNS.items()
    }
    runs["pcr"] = runs["dlinear"].fit_pcr(folder / "long.csv", experts=2, rank=1)
    for name, run in runs.items():
        run.save(folder / name)
        run.predict(folder / TABLES[name], level=60).to_csv(folder / f"{name}.expected.csv")


def save_mixtures(folder):
    """Format 3's runs, which are fitted on format 2's tables."""
    table = folder.parent / "format2" / "wide.csv"
    network = {"epochs": 3, "model_options": RUNS["dprnet"]["model_options"]}
    runs = {
        "auto": Forecaster(H, L, **network).fit(table, progress=False),
        "ridge": Forecaster(H, L, "ridge").fit(table, progress=False),
        "dlinear": Forecaster(H, L, "dlinear", epochs=3).fit(table, progress=False),
        "short": Forecaster(48).fit(table, progress=False),
    }
    runs["auto_pcr"] = runs["auto"].fit_pcr(table, experts=2, rank=1)
    assert runs["auto_pcr"].network.alpha > 0
    for name, run in runs.items():
        run.save(folder / name)
        run.predict(table, level=60).to_csv(folder / f"{name}.expected.csv")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    steps_of = {"format2": (save_modules, save_exact_output, save_runs), "format3": (save_mixtures,)}
    for save in steps_of[target.name]:
        save(target)
