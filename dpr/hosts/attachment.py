"""What an adapted model holds besides its layer.

The layer is registered once, as its owner's child `dpr`. Each head holds a plain reference to it, and gets a
subclass that calls it (see `dpr.hosts.mixins`).
"""

import json
import warnings
from typing import Any

from torch import Tensor, nn

from dpr.hosts import model_output, optimiser_hook
from dpr.hosts.layout import Layout
from dpr.hosts.mixins import Mixin
from dpr.hosts.paths import attribute_at, first_parameter
from dpr.layer import DPR


class Link:
    """How one head reaches the layer. DataParallel's replicas share it."""

    def __init__(self, path: str, layout: Layout) -> None:
        self.path, self.layout, self.called = path, layout, False

    def recalibrate(self, layer: DPR, x: Any) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"head {self.path!r} got a {type(x).__name__} first, but DPR needs a tensor")
        self.called = True
        return self.layout.from_sequences(layer(self.layout.to_sequences(x, layer.d_model)), x)


class PrecededByDPR(Mixin):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = self._dpr_link.recalibrate(self._dpr_layer, args[0]), *args[1:]
        else:
            name = first_parameter(self)
            kwargs[name] = self._dpr_link.recalibrate(self._dpr_layer, kwargs.get(name))
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


class FollowedByDPR(Mixin):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        output, key = super().__call__(*args, **kwargs), "last_hidden_state"  # type: ignore[misc]
        hidden = self._dpr_link.recalibrate(self._dpr_layer, model_output.get_tensor(output, key))
        return model_output.with_tensor(output, key, hidden)


class Attachment:
    """The hooks on the layer's owner. Each works on the module that it is given, which may be a replica."""

    def __init__(self, owner: Any, links: list[Link], arguments: dict[str, Any]) -> None:
        self.layer, self.links, self.arguments = owner.dpr, links, arguments
        self.unset = self.layer.gamma.is_meta
        self.handles = [
            owner.register_forward_pre_hook(self.relink),
            owner.register_forward_hook(self.check_called),
            owner.register_load_state_dict_pre_hook(self.complete_checkpoint),
        ]
        optimiser_hook.add_layer(self.layer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        optimiser_hook.add_layer(self.layer)  # of a copy, or of a model that a new process loads

    def arguments_json(self) -> str:
        """What attaches the same layer again. Its sizes may be NumPy's numbers."""
        return json.dumps(self.arguments, default=lambda number: number.item())

    def relink(self, owner: Any, args: Any) -> None:
        """A replica's head starts with the original's layer, which is on another device."""
        layer = owner._modules["dpr"]
        for link in self.links:
            head = attribute_at(owner, link.path)
            if getattr(head, "_dpr_layer", None) is not layer:
                if not isinstance(head, Mixin):
                    raise RuntimeError(
                        f"head {link.path!r} was replaced: call detach_dpr, then attach_dpr again"
                    )
                vars(head)["_dpr_layer"] = layer

    def check_called(self, owner: nn.Module, args: Any, output: Any) -> None:
        for link in self.links:
            if not link.called:
                raise RuntimeError(
                    f"the model never called head {link.path!r}, so DPR did nothing: call detach_dpr, then "
                    "attach_dpr with a head= that its forward pass calls"
                )

    def complete_checkpoint(
        self, owner: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
    ) -> None:
        """Let a checkpoint from before the adapter load strictly, and give the outputs that it gave then."""
        layer, unset, self.unset = owner.dpr, self.unset, False
        if any(key.startswith(f"{prefix}dpr.") for key in state):
            return
        names = [prefix + name for name, _ in owner.named_parameters() if not name.startswith("dpr.")]
        if names and all(name in state for name in names):
            if layer.gamma.is_meta and metadata.get("assign_to_params_buffers"):
                layer.to_empty(device=state[names[0]].device)
            if unset or layer.gamma.is_meta:
                layer.reset_parameters()
            elif (layer.gamma != layer.initial_gamma).any():
                warnings.warn("this checkpoint has no DPR weights, so DPR's gamma is reset", stacklevel=2)
                nn.init.constant_(layer.gamma, layer.initial_gamma)
        state.update(layer.state_dict(prefix=f"{prefix}dpr.", keep_vars=True))
