"""Find a model's prediction heads, from the registry or from what the caller says. Imports no host."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from torch import nn

from dpr.common.messages import argument, listed
from dpr.hosts.module_paths import attribute_at, join, matching_paths, unwrap, wrapped_path
from dpr.hosts.registry import HOSTS, TSLIB, Host

Heads = str | nn.Module | Sequence[str | nn.Module]
_ROWS = {(host.library, host.name): host for host in HOSTS}


class Site(NamedTuple):
    host: Host | None  # None for heads that the registry does not know
    root: str  # the path of the host, or else of the innermost wrapped module that holds the heads
    heads: tuple[str, ...]  # their paths from `root`
    layout: str | None


def find_heads(
    model: nn.Module, head: Heads | None, layout: str | None, hint: Callable[[str], str] = str
) -> Site:
    """`hint` may rewrite an error's list of the likely heads."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but should be a torch.nn.Module")
    known = list(known_sites(model))
    if head is not None:
        paths = _named(model, "head", head, matching_paths, lambda: hint(_likely_heads(model)))
        same = [site for site in known if [join(site.root, name) for name in site.heads] == paths]
        site = same[0] if same else _own_site(model, paths)
    elif len(known) == 1:
        site = known[0]
    else:
        problem = f"holds {len(known)} known forecasters" if known else "is not a known forecaster"
        raise ValueError(
            f"{type(unwrap(model)[1]).__name__} {problem}: name its head and layout, as in "
            f"{argument('head', 'projection')}, {argument('layout', 'B L d')}. "
            f"{_likely_heads(model, known) if known else hint(_likely_heads(model))}"
        )
    return site if layout is None else site._replace(layout=layout)


def find_blocks(model: nn.Module, after: Heads, layout: str | None) -> Site:
    """The modules that `after` names, in the known host that holds them all, if there is one."""
    paths = _named(model, "after", after, _matching_ends, lambda: _likely_blocks(model))
    for host, root, _, _ in known_sites(model):
        if not root or all(path.startswith(f"{root}.") for path in paths):
            return Site(host, root, _relative(paths, root), layout)
    return _own_site(model, paths)._replace(layout=layout)


def width_of(model: nn.Module, path: str | Callable[[nn.Module], int]) -> int | None:
    """Read a known host's `width`, whose first name may be a pattern."""
    if callable(path):
        return path(model)
    first, _, rest = path.partition(".")
    return attribute_at(model, join(*matching_paths(model, first)[:1], rest) if "*" in first else path)


def known_sites(module: nn.Module, path: str = "") -> Iterator[Site]:
    host = _row_of(module)
    heads = tuple(matching_paths(module, host.head)) if host and host.head else ()
    if host and (heads or not host.head):
        mixed = host.per_channel_if and not attribute_at(module, host.per_channel_if)
        yield Site(host, path, heads, "B L d" if mixed else host.layout)
    else:
        for name, child in module.named_children():
            yield from known_sites(child, join(path, name))


def _row_of(module: nn.Module) -> Host | None:
    for cls in type(module).__mro__:
        keys = [(cls.__module__.partition(".")[0], cls.__name__)]
        if cls.__name__ == "Model" and str(getattr(module, "task_name", "")).endswith("_forecast"):
            # A checkout can be imported under any name, but its files keep theirs.
            file = attribute_at(vars(cls).get("__init__"), "__code__.co_filename") or ""
            keys = [(TSLIB, PurePath(file).stem), (TSLIB, cls.__module__.rpartition(".")[2])]
        for key in keys:
            if key in _ROWS:
                return _ROWS[key]
    return None


def _named(
    model: nn.Module,
    keyword: str,
    given: Heads,
    match: Callable[[nn.Module, str], list[str]],
    hint: Callable[[], str],
) -> list[str]:
    paths, keyword = [], argument(keyword)
    for one in given if isinstance(given, (list, tuple)) and given else [given]:
        if isinstance(one, str):
            found = match(model, one)
        elif isinstance(one, nn.Module):
            found = [name for name, module in model.named_modules() if name and module is unwrap(one)[1]]
        else:
            raise TypeError(f"{keyword} is {given!r}, but should be a submodule, its name, or a list of them")
        if not found:
            raise ValueError(f"{keyword} is {one!r}, but the model has no such submodule. {hint()}")
        paths += found
    for path in paths:
        if isinstance(model.get_submodule(path), (nn.ModuleList, nn.ModuleDict)):
            raise ValueError(f"{keyword} {path!r} is a container, which is never called: pass '{path}.*'")
    return list(dict.fromkeys(paths))


def _matching_ends(model: nn.Module, pattern: str) -> list[str]:
    """The submodules whose whole name matches, or else those whose name ends so, as in peft."""
    ends = (join(name, path) for name, m in model.named_modules() for path in matching_paths(m, pattern))
    return matching_paths(model, pattern) or list(ends)


def _own_site(model: nn.Module, paths: list[str]) -> Site:
    # DataParallel copies only what it wraps, so a layer has to live inside with the heads.
    wrapped = [join(name, wrapped_path(m)) for name, m in model.named_modules() if wrapped_path(m)]
    root = max((w for w in wrapped if all(path.startswith(f"{w}.") for path in paths)), key=len, default="")
    return Site(None, root, _relative(paths, root), None)


def _relative(paths: list[str], root: str) -> tuple[str, ...]:
    return tuple(path[len(root) :].lstrip(".") for path in paths)


def _likely_blocks(model: nn.Module) -> str:
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists.sort(key=lambda name: name.count("."))
    return f"Its lists of modules: {listed([join(name, '*') for name in lists], 5) or 'none'}"


def _likely_heads(model: nn.Module, known: Sequence[Site] = ()) -> str:
    """The known hosts' heads, or else the last linear maps, those with a head's name first."""
    names = [join(site.root, name) for site in known for name in site.heads]
    if not names:
        maps = [name for name, m in model.named_modules() if name and isinstance(m, (nn.Linear, nn.Conv1d))]
        maps.reverse()
        hints = ("head", "proj", "out", "pred", "fc")
        names = sorted(maps, key=lambda n: (n.count("."), not any(hint in n.lower() for hint in hints)))
    shown = [f"{name!r} ({_describe(model.get_submodule(name))})" for name in names[:5]]
    return f"Likely heads: {', '.join(shown)}" if shown else "It has no Linear or Conv1d submodule"


def _describe(module: nn.Module) -> str:
    return f"{type(module).__name__} {', '.join(module.extra_repr().split(', ')[:2])}".strip()
