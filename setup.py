"""Hands the native modules to `csrc/build.py`; all else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from csrc.build import PLANNERS, build, buildable_modules


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        for name in PLANNERS:  # or the wheel would take in a module that an earlier build left
            Path(self.get_ext_fullpath(name)).unlink(missing_ok=True)
        targets = {e.name: Path(self.get_ext_fullpath(e.name)) for e in self.extensions}
        build(targets, Path(self.build_temp))


setup(ext_modules=[Extension(name, []) for name in buildable_modules()], cmdclass={"build_ext": NinjaBuild})
