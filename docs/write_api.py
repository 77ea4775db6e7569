"""Write docs/api.md from the public names' docstrings: `python -m docs.write_api`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dpr
import dpr.adapter
import dpr.plots
import dpr.training
import dpr_kernels

PAGE = Path(__file__).with_name("api.md")
NAMES = {
    dpr_kernels: dpr_kernels.__all__,
    dpr: dpr.__all__,
    dpr.adapter: ["load_lightning", "load_neuralforecast", "load_pretrained"],
    dpr.plots: dpr.plots.__all__,
    dpr.training: ["processes", "Recipe"],
}
_INTRODUCTION = "This page is generated from the docstrings. To update it, run `python -m docs.write_api`."
_WIDTH = 100
_SECTION = re.compile(r"(Args|Attributes|Returns|Raises):\n")


def page() -> str:
    parts = ["# API reference", _INTRODUCTION]
    for package, names in NAMES.items():
        parts.append(f"## Names in `{package.__name__}`")
        for name in sorted(names, key=str.lower):
            parts += _entry(name, public := getattr(package, name), "###")
            if inspect.isclass(public):
                for member, value in _members(public):
                    parts += _entry(f"{name}.{member}", value, "####")
    return "\n\n".join(parts) + "\n"


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """The documented public methods and properties that this project defines, inherited ones included."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("dpr")]
    for name in dict.fromkeys(name for base in ours for name in vars(base) if not name.startswith("_")):
        value = getattr(cls, name)
        if (inspect.isroutine(value) or isinstance(value, property)) and value.__doc__:
            yield name, value


def _entry(name: str, value: Any, level: str) -> Iterator[str]:
    yield f"{level} `{name}`"
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Warning)):
        yield f"```text\n{_signature(name, value)}\n```"
    if not value.__doc__:
        raise ValueError(f"{name} is public, but has no docstring")
    yield from map(_markdown, inspect.cleandoc(value.__doc__).split("\n\n"))


def _signature(name: str, function: Any) -> str:
    """Without annotations, whose spelling depends on the versions of Python and of the libraries."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(bare)}", _WIDTH, subsequent_indent="    ")


def _markdown(paragraph: str) -> str:
    if paragraph.startswith(" "):
        return f"```text\n{textwrap.dedent(paragraph)}\n```"
    if not (section := _SECTION.match(paragraph)):
        return _escaped(paragraph)
    body = _escaped(textwrap.dedent(paragraph[section.end() :]))
    return f"**{section[1]}**\n\n" + re.sub(r"(?m)^(\w+(?:, \w+)*):", r"- `\1`:", body)


def _escaped(text: str) -> str:
    """Outside backticks, a * or a < in a docstring is no markup."""
    return re.sub(r"(`[^`]*`)|([*<])", lambda match: match[1] or f"\\{match[2]}", text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
