"""What an adapted model holds besides its layer.

The layer is registered once, as its owner's child `dpr`. Each head holds a plain reference to it, and gets a
subclass that calls it (see `dpr.hosts.mixins`). With `after=`, that child holds several layers, and the
"heads" here are the modules that they follow.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpr.common.messages import argument
from dpr.hosts import model_output, optimiser_hook, peft
from dpr.hosts.layout import Layout
from dpr.hosts.mixins import Mixin, mix_in, mix_out
from dpr.hosts.module_paths import attribute_at, first_parameter, is_from, modules_along
from dpr.hosts.padding import Padding, PaddingGuard, guards_for
from dpr.layer import DPR, dpr_layers

ARGUMENTS_KEY = "dpr"  # in the owner's entry of a state dict's `_metadata`


class Layers(nn.Module):
    """One layer for each module of `after=`, in order. Not a ModuleList, which peft cannot save."""

    def __init__(self, layers: Sequence[DPR]) -> None:
        super().__init__()
        for index, layer in enumerate(layers):
            self.add_module(str(index), layer)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> DPR:
        return list(self._modules.values())[index]  # type: ignore[return-value]

    def forward(self, x: Tensor, index: int, mask: Tensor | None) -> Tensor:
        return self[index](x, mask=mask)


class Link:
    """How one head reaches the layer. DataParallel's replicas share it, and users' pickles hold it."""

    width = 0  # the layer's d_model
    follows = False  # the layer takes the module's output, and not its input
    index: int | None = None  # among `Layers`
    padding: Padding | None = None  # where the module gets a mask for the layer
    refuses_padding = False  # the layer convolves, and would not be told of any padding
    in_peft = False  # the head is one of peft's wrappers
    guessed = False  # the layout is the default, and no call has borne it out yet
    tokens = 0  # the length that such a layout took for L
    needs_history = False  # the layer is causal, in a model that may generate one step at a time
    got_one_step = False  # in the latest call

    def __init__(self, path: str, layout: Layout) -> None:
        self.path, self.layout, self.called = path, layout, False

    def connect(self, head: nn.Module, layer: nn.Module) -> None:
        if "_dpr_link" not in vars(head):
            for inner in head.modules():  # peft may have wrapped or copied the old head, with its link
                if attribute_at(vars(inner).get("_dpr_link"), "path") == self.path:
                    disconnect(inner)
            mix_in(head, FollowedByDPR if self.follows else PrecededByDPR)
            self.in_peft = is_from(head, "peft")
        vars(head).update(_dpr_layer=layer, _dpr_link=self)

    def recalibrate(self, layer: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Apply the layer to x. `args` and `kwargs` are the head's, and may hold a mask."""
        if not isinstance(x, Tensor):
            what = "returned" if self.follows else "got"
            raise TypeError(f"{self.path!r} {what} a {type(x).__name__} first, but DPR needs a tensor")
        self.called = True
        sequences = self.layout.to_sequences(x, self.width or layer.d_model)
        if self.guessed:
            self.tokens = sequences.shape[-2]
        if self.needs_history:
            self._refuse_single_steps(sequences.shape[-2])
        if self.index is None:
            return self.layout.from_sequences(layer(sequences), x)
        mask = self.padding.real_tokens(args, kwargs, sequences.shape[:-1]) if self.padding else None
        return self.layout.from_sequences(layer(sequences, self.index, mask), x)

    def refuse_mixed_channels(self, inputs: Any, output: Any) -> None:
        """Raise if the default layout's L is as long as the last axis of the window and of the forecast."""
        tokens, self.tokens = self.tokens, 0
        if not self.guessed:
            return
        window, forecast = model_output.first_window(inputs), model_output.first_window(output)
        ends_in_tokens = [x is not None and _is_sure(x.shape[-1] == tokens) for x in (window, forecast)]
        if all(ends_in_tokens) and _is_sure(tokens > 1):
            cure = argument("layout", "B C d")  # first, as Dynamo cannot break a graph inside the f-string
            raise ValueError(
                f"the {tokens} tokens at {self.path!r} look like the model's channels, which the default "
                f"layout would mix: to keep them apart, attach with {cure}, or with 'B C (L d)' for "
                "flattened patches; to convolve along that axis, with 'B ... L d'"
            )
        if not torch.compiler.is_compiling():  # where a changed flag would compile the model again
            self.guessed = False

    def _refuse_single_steps(self, length: int) -> None:
        if length == 1 and self.got_one_step:
            self.got_one_step = False
            raise RuntimeError(
                f"{self.path!r} gets one step at a time, so the causal layer lacks the history that it has "
                "in a whole sequence: pass all steps so far through it, or attach with "
                f"{argument('kernel_sizes', (1,))}"
            )
        self.got_one_step = bool(length == 1)


def _is_sure(comparison: Any) -> bool:
    """Decide a comparison of sizes without fixing a size that an exported graph keeps dynamic."""
    # In torch 2.11, `is_exporting` is true under `torch.compile` too.
    if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
        return bool(comparison)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(comparison)


def disconnect(head: nn.Module) -> None:
    del vars(head)["_dpr_layer"], vars(head)["_dpr_link"]
    mix_out(head)


class PrecededByDPR(Mixin):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        link, layer = self._dpr_link, self._dpr_layer
        if args:
            args = link.recalibrate(layer, args[0], args, kwargs), *args[1:]
        else:
            name = first_parameter(self)
            kwargs[name] = link.recalibrate(layer, kwargs.get(name), args, kwargs)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


class FollowedByDPR(Mixin):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)  # type: ignore[misc]
        key = model_output.hidden_key(output)
        hidden = model_output.get_tensor(output, key)
        hidden = self._dpr_link.recalibrate(self._dpr_layer, hidden, args, kwargs)
        return model_output.with_tensor(output, key, hidden)


class Attachment:
    """The hooks on the layer's owner. Each works on the module that it is given, which may be a replica."""

    switched_off: Sequence[tuple[nn.Module, str, Any]] = ()  # a module, an attribute and its old value

    def __init__(self, owner: Any, links: list[Link], arguments: dict[str, Any]) -> None:
        self.layer, self.links, self.arguments = owner.dpr, links, arguments
        self.unset = dpr_layers(self.layer)[0].gamma.is_meta  # so the next load has to initialise it
        self.handles = [
            owner.register_forward_pre_hook(self.relink),
            owner.register_forward_hook(self.check_called),
            owner.register_load_state_dict_pre_hook(self.complete_checkpoint),
            owner.register_state_dict_post_hook(note_arguments),
        ]
        if any(link.guessed for link in links):
            self.handles.append(owner.register_forward_hook(self.check_layout, with_kwargs=True))
        self._guard_against_padding(owner)
        self._switch_off_fast_paths(owner)
        optimiser_hook.add_layer(self.layer)
        peft.extend_peft()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        optimiser_hook.add_layer(self.layer)  # of a copy, or of a model that a new process loads
        peft.extend_peft()

    def _guard_against_padding(self, owner: nn.Module) -> None:
        guards: dict[nn.Module, PaddingGuard] = {}
        for link in self.links:
            if link.refuses_padding:
                guards |= guards_for(owner, link.path)
        for module, guard in guards.items():
            self.handles.append(module.register_forward_pre_hook(guard, with_kwargs=True))

    def _switch_off_fast_paths(self, owner: nn.Module) -> None:
        switches = {switch for link in self.links for switch in _fast_paths(owner, link.path)}
        self.switched_off = [(module, name, getattr(module, name)) for module, name in switches]
        for module, name in switches:
            setattr(module, name, False)

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        for module, name, value in self.switched_off:
            setattr(module, name, value)

    def arguments_json(self) -> str:
        """What attaches the same layer again. Its sizes may be NumPy's numbers, or a range."""
        return json.dumps(self.arguments, default=lambda x: x.item() if hasattr(x, "item") else list(x))

    def relink(self, owner: Any, args: Any) -> None:
        """Point each head at this owner's layer, before a forward pass.

        A replica's head starts with the original's layer, and peft wraps or unwraps heads and layers.
        """
        layer = owner._modules["dpr"]
        for link in self.links:
            head = attribute_at(owner, link.path)
            if getattr(head, "_dpr_layer", None) is not layer:
                changed_by_peft = head is not None and (link.in_peft or is_from(head, "peft"))
                if not (isinstance(head, Mixin) or changed_by_peft):
                    raise RuntimeError(f"{link.path!r} was replaced: call detach_dpr, then attach_dpr again")
                link.connect(head, layer)
            # A new call starts a new sequence, unless `generate` calls the owner once for each step.
            if link.needs_history and not hasattr(owner, "generate"):
                link.got_one_step = False

    def check_called(self, owner: nn.Module, args: Any, output: Any) -> None:
        for link in self.links:
            if not link.called:
                place = repr(link.path) if link.follows else f"head {link.path!r}"
                raise RuntimeError(
                    f"the model never called {place}, so DPR did nothing: call detach_dpr, then attach_dpr "
                    "at a module that its forward pass calls"
                )

    def check_layout(self, owner: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        for link in self.links:
            link.refuse_mixed_channels((args, kwargs), output)

    def complete_checkpoint(
        self, owner: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
    ) -> None:
        """Let a checkpoint from before the adapter load strictly, and give the outputs that it gave then."""
        unset, self.unset = self.unset, False
        if any(key.startswith(f"{prefix}dpr.") for key in state):
            for link in self.links:
                link.guessed = False  # the weights were trained in this layout, whatever it mixes
            peft.rename_weights(owner.dpr, state, f"{prefix}dpr.")
            return
        names = [prefix + name for name, _ in owner.named_parameters() if not name.startswith("dpr.")]
        if names and all(name in state for name in names):  # a partial checkpoint leaves the layer alone
            for layer in dpr_layers(owner.dpr):
                if layer.gamma.is_meta and metadata.get("assign_to_params_buffers"):
                    layer.to_empty(device=state[names[0]].device)
                _reset(layer, is_initialised=not (unset or layer.gamma.is_meta))
        state.update(owner.dpr.state_dict(prefix=f"{prefix}dpr.", keep_vars=True))


def _reset(layer: DPR, is_initialised: bool) -> None:
    if not is_initialised:
        layer.reset_parameters()
    elif (layer.gamma != layer.initial_gamma).any():
        warnings.warn("this checkpoint has no DPR weights, so DPR's gamma is reset", stacklevel=2)
        nn.init.constant_(layer.gamma, layer.initial_gamma)


def note_arguments(owner: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """`torch.save` keeps a state dict's metadata, so a loader can attach the layer again."""
    metadata[ARGUMENTS_KEY] = owner._dpr_attachment.arguments_json()


def _fast_paths(owner: nn.Module, path: str) -> Iterator[tuple[nn.Module, str]]:
    """The attributes that let PyTorch's encoders, in inference, skip a submodule or nest its tensors."""
    for module in modules_along(owner, path)[:-1]:
        if isinstance(module, nn.TransformerEncoderLayer):
            yield module, "activation_relu_or_gelu"
        elif isinstance(module, nn.TransformerEncoder):
            yield module, "use_nested_tensor"
