"""The hardware and versions that a result belongs to."""

import importlib.metadata
import platform

import torch


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def describe_machine() -> dict[str, str]:
    facts = {name: _version(name) for name in ("dpr-kernels", "triton")}
    facts["torch"] = str(torch.__version__)
    facts["python"] = platform.python_version()
    facts["system"] = f"{platform.system()} {platform.machine()}"
    name, vectors = torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()
    facts["cpu"] = f"{name}, {vectors}, {torch.get_num_threads()} threads"
    facts["gpu"] = "none"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        facts["gpu"] = f"{torch.cuda.get_device_name()}, sm_{major}{minor}, CUDA {torch.version.cuda}"
    return facts
