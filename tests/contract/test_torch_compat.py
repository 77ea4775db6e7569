"""A torch that has lost a private name still imports the package, and every call stays right."""

import importlib.util
import re
from pathlib import Path

import pytest

from dpr_kernels.dispatch import fast_path, torch_compat
from tests.backends import Backend
from tests.contract import test_autograd, test_compilers
from tests.dpr_calls import assert_right, make_call

ROOT = Path(torch_compat.__file__).parents[2]


def test_this_torch_has_every_private_name():
    assert torch_compat.HAS_PRIVATE_NAMES


def test_no_other_private_name_is_used():
    private = re.compile(
        r"\b(?:torch|forward_ad)(?:\.\w+)*?\._[A-Za-z][\w.]*|from torch[\w.]*(?:\.| import )_\w+"
    )
    used = {
        (path.name, name.rpartition(".")[2])
        for path in (ROOT / "dpr_kernels").rglob("*.py")
        for name in private.findall(re.sub(r'"[^"\n]*"', "", path.read_text()))
    }
    assert used == {("torch_compat.py", name.rpartition(".")[2]) for name in torch_compat.PRIVATE_NAMES}


@pytest.mark.parametrize("name", torch_compat.PRIVATE_NAMES)
def test_a_lost_name_is_noticed_on_import(monkeypatch, name):
    monkeypatch.delattr(f"torch.{name}")
    fresh = importlib.util.module_from_spec(torch_compat.__spec__)
    torch_compat.__spec__.loader.exec_module(fresh)
    assert not fresh.HAS_PRIVATE_NAMES
    assert not fresh.allows_fast_path()


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
def test_without_them_calls_take_the_dispatcher_and_transforms_the_reference(monkeypatch, kernels):
    monkeypatch.setattr(torch_compat, "HAS_PRIVATE_NAMES", False)
    assert_right(make_call(), "cpu")
    assert not fast_path.plan_cache
    cpu = Backend("cpu", "cpu")
    test_autograd.test_func_grad(cpu)
    test_autograd.test_vmap_over_inputs_and_over_parameters(cpu)
    test_autograd.test_forward_mode_matches_finite_differences(cpu, "dual tensors")
    test_autograd.test_second_derivatives(cpu)
    test_compilers.test_export(cpu, strict=False)
