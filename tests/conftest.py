import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import dpr_kernels
from dpr_kernels.dispatch import fast_path

# Triton reads this when it is imported. With no GPU, the real kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    importlib.import_module("tests.triton_backend.interpreter").skip_idle_work()

# Every run draws the same examples, and none depends on the machine's speed.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.dpr_calls", "tests.ridge.problems")

collect_ignore = ["release"]  # `make release` and `make sanitize` name its files


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that take minutes or 20 GB")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--huge"):
        for item in items:
            if item.get_closest_marker("huge"):
                item.add_marker(pytest.mark.skip(reason="slow and large: pass --huge"))


@pytest.fixture(autouse=True)
def _no_call_is_remembered():
    """Tests patch which back ends there are and what they take, which no program can change."""
    fast_path.plan_cache.clear()


@pytest.fixture
def nan_filled(monkeypatch):
    """New buffers hold NaN, so an element that a kernel does not write fails the comparison."""
    if dpr_kernels.backends()["cpu"]:
        monkeypatch.setattr("dpr_kernels.runtime.cpu.KEPT_FLOATS", 0)  # so the workspace is new too
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    assert torch.empty_like(torch.zeros(3)).isnan().all()
    yield
    torch.set_deterministic_debug_mode(before)


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets, which do not ship with the project, are not beside the checkout")
    return folder
