"""Models and corrections that were saved with 0.2.0 give the numbers that they gave then."""

import copy
import gzip
import io
from pathlib import Path

import pytest
import torch

from dpr import PCR, DLinear
from tests.hosts import zoo
from tests.hosts.conftest import unreported_warnings  # noqa: F401  (it also puts the hosts on the path)
from tests.released.make_pcr import HOSTS

SAVED = Path(__file__).parent / "format3"


def load(name):
    return torch.load(io.BytesIO(gzip.decompress((SAVED / name).read_bytes())), weights_only=False)


@pytest.mark.parametrize("name", ["adapted", "pcr", "dprnet"])
def test_a_pickled_module_and_its_state_dict_give_the_same_numbers(name):
    module, tensors = load("modules.pt.gz")[name], load("tensors.pt.gz")
    again = copy.deepcopy(module)
    again.load_state_dict(tensors[f"{name}_state"])
    for each in (module, again):
        torch.testing.assert_close(each(tensors["x"]), tensors[name])


def test_a_correction_file_gives_the_same_numbers_and_can_be_saved_again(tmp_path):
    tensors, backbone = load("tensors.pt.gz"), DLinear(32, 8, 3)
    backbone.load_state_dict(tensors["backbone_state"])
    pcr = PCR.load_correction(backbone, SAVED / "correction.safetensors")
    pcr.save_correction(tmp_path / "again.safetensors")
    for each in (pcr, PCR.load_correction(backbone, tmp_path / "again.safetensors")):
        torch.testing.assert_close(each(tensors["x"]), tensors["pcr"])
        assert each.report == load("modules.pt.gz")["pcr"].report


@pytest.mark.filterwarnings("error::dpr.pcr.UncorrectedWarning")
@pytest.mark.parametrize("host", HOSTS)
def test_a_pickle_and_a_file_of_pcr_on_a_pretrained_model_give_the_same_numbers(host, tmp_path):
    saved = load("pretrained_pcr.pt.gz")[host]
    pcr = saved["pcr"]
    pcr.backbone = zoo.build(host).model.eval()
    pcr.backbone.load_state_dict(saved["backbone"])
    torch.testing.assert_close(pcr(saved["x"])[0], saved["y"], atol=1e-4, rtol=1e-4)

    path = tmp_path / "pcr.safetensors"
    path.write_bytes(saved["file"])
    series = {"series": ["up", "down"]} if "chronos" in host else {}
    forecast = PCR.load_correction(pcr.backbone, path)(saved["x"], **series)[0]
    torch.testing.assert_close(forecast, saved["y"], atol=1e-4, rtol=1e-4)
