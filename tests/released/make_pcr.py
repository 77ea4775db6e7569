"""PCR on the pretrained families. format3/pretrained_pcr.pt.gz was made by this script at commit f5beea7.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=.:.venv/hosts python PATH/TO/make_pcr.py PATH/TO/format3

A pickle of a library's model needs that library's version, so each backbone is saved as a state dict.
"""

import gzip
import sys
import tempfile
from pathlib import Path

import torch

from dpr import PCR
from tests.hosts import zoo

HOSTS = ["chronos-Bolt", "chronos-2", "tsfm-TinyTimeMixer"]


@torch.no_grad()
def saved(host):
    model = zoo.build(host).model.eval()
    pcr = PCR(model, experts=2, rank=1)
    if "chronos" in host:
        x, names = torch.randn(64, zoo.L), ["up", "down"]
        batches = [(x, model(x).quantile_preds[:, 2] + torch.tensor([[1], [-1]] * 32), names * 32)]
        pcr.fit(batches, batches, rounds=1)
        pcr, x = pcr.for_series(names), x[:2, -8:]  # a context that the fit has not seen
    else:
        x = torch.randn(32, zoo.L, zoo.C)
        batches = [(x, model(x).prediction_outputs + 1)]
        pcr.fit(batches, batches, rounds=1)
    assert pcr.alpha > 0
    x = x[:2].clone()
    with tempfile.TemporaryDirectory() as folder:
        pcr.save_correction(path := Path(folder, "pcr.safetensors"))
        file = path.read_bytes()
    y, pcr.backbone = pcr(x)[0], None
    return {"pcr": pcr, "file": file, "backbone": model.state_dict(), "x": x, "y": y}


if __name__ == "__main__":
    with gzip.GzipFile(Path(sys.argv[1], "pretrained_pcr.pt.gz"), "wb", mtime=0) as file:
        torch.save({host: saved(host) for host in HOSTS}, file)
