"""A torch that has lost a private name still imports the package, and every call stays right."""

import importlib
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dpr_kernels import backends, fast_path_status
from dpr_kernels.dispatch import fast_path, torch_compat
from tests.contract import test_autograd, test_compilers, test_fast_path
from tests.dpr_calls import assert_right, make_call

ROOT = Path(torch_compat.__file__).parents[2]


def test_this_torch_has_every_private_name():
    assert not torch_compat.LOST
    assert bool(fast_path_status()) == bool(backends()["cpu"])


def test_no_other_private_name_is_used():
    private = re.compile(
        r"\b(?:torch|forward_ad|profiler)(?:\.\w+)*?\._[A-Za-z][\w.]*"
        r"|from torch[\w.]*(?:\.| import )_\w+"
        r'|(?<=_find\(")[\w.]*\._\w+'
    )
    used = {
        (path.name, name.rpartition(".")[2])
        for path in (ROOT / "dpr_kernels").rglob("*.py")
        for name in private.findall(re.sub(r'(?<!_find\()"[\w.]*"', "", path.read_text()))
    }
    known = [*torch_compat.PRIVATE_NAMES, "compiler._is_exporting_flag"]  # the last only before torch 2.13
    assert used == {("torch_compat.py", name.rpartition(".")[2]) for name in known}


@pytest.fixture
def lose():
    """Import the module again, as under a torch without a name."""

    def lose(name):
        with pytest.MonkeyPatch.context() as during_import:  # torch's own code still needs the name
            during_import.delattr(f"torch.{name}")
            importlib.reload(torch_compat)

    yield lose
    importlib.reload(torch_compat)


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", [*torch_compat.PRIVATE_NAMES, "jit.is_tracing"])
def test_a_lost_name_costs_only_its_own_answer(lose, kernels, name):
    if name == "jit.is_tracing" and not hasattr(torch.jit, "is_tracing"):
        pytest.skip("this torch has lost it already")
    lose(name)
    status = fast_path_status()
    assert (name in status.detail) == (name in torch_compat.PRIVATE_NAMES)
    assert_right(make_call(), "cpu")
    assert bool(status) == bool(fast_path.plan_cache) == (name != "_C._len_torch_dispatch_stack")

    test_autograd.test_func_grad(kernels)
    test_autograd.test_vmap_over_inputs_and_over_parameters(kernels)
    test_autograd.test_forward_mode_matches_finite_differences(kernels, "dual tensors")
    test_autograd.test_second_derivatives(kernels)
    test_fast_path.test_modes_see_the_kernel(TorchDispatchMode, "__torch_dispatch__")
    if name.startswith("_C"):
        torch.compiler.reset()
        test_compilers.test_compiled_vmap()
        test_compilers.test_export(kernels, strict=False)
