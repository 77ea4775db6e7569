"""Adapt pretrained forecasters in five ways. Results are added to results/pretrained.jsonl.

    python -m benchmarks.pcr.pretrained DATA_DIR CACHE [--models ttm-r2] [--sets Weather] [--methods pcr]

A result that the file already has is not measured again, so a run can be stopped and resumed.
It needs chronos-forecasting, granite-tsfm and peft, and downloads the two models from Hugging Face.
"""

import argparse
import itertools
from pathlib import Path

import torch

from benchmarks.pcr.pretrained import methods
from benchmarks.pcr.pretrained.backbones import BACKBONES
from benchmarks.pcr.pretrained.problem import Problem
from benchmarks.pcr.pretrained.report import METHODS, RESULTS, read_results
from benchmarks.pcr.tasks import record

# The sets of `benchmarks.pcr` that are long enough for TTM's look-back and horizon.
SETS = [
    "Sunspots",
    "Weather",
    "LosSpeed",
    "ETTh1",
    "ETTm1",
    "ETTm2",
    "Traffic20",
    "Exchange",
    "NABCPU",
    "VIX",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path, help="a folder for the frozen models' features, about 500 MB")
    for option, choices in {"--models": list(BACKBONES), "--sets": SETS, "--methods": list(METHODS)}.items():
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name, model in itertools.product(args.sets, args.models):
        problem = Problem(model, name, args.data, args.cache)
        for method in args.methods:
            if (model, name, method) not in read_results():
                result = getattr(methods, method)(problem)
                record("pretrained", RESULTS, model=model, set=name, method=method, **result)
