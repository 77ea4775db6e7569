"""Keep the adapter through transformers' `save_pretrained` and `from_pretrained`.

That loader rebuilds a model from its config, and only logs the weights that it does not expect. So an adapted
model's config names a file of weights that the loader refuses, in words that say which loader to use.
"""

from typing import Any

from dpr.hosts import peft
from dpr.hosts.mixins import Mixin, mix_in, mix_out
from dpr.layer import DPR

WEIGHTS_KEY = "transformers_weights"
_NOTICE = "(this model has DPR: load it with load_pretrained from dpr.adapter)"


class SavesDPR(Mixin):
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Only for this call, as several models may share a config.
        self.config.dpr = self._dpr_attachment.arguments_json()
        mix_in(self.config, _NamesNoWeights)
        try:
            return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]
        finally:
            mix_out(self.config)
            del self.config.dpr

    def _init_weights(self: Any, module: Any) -> None:
        """`from_pretrained` calls this to fill what a checkpoint lacks, and protects the loaded weights."""
        super()._init_weights(module)  # type: ignore[misc]
        if isinstance(module, DPR) and self._dpr_attachment.unset:
            module.reset_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # the last thing that peft does to a model that it adapts
            peft.after_injection(self)

    def __delattr__(self: Any, name: str) -> None:
        super().__delattr__(name)
        if name == "peft_config":  # the last thing that peft does to a model that it merges or unloads
            self._dpr_attachment.relink(self, ())


class _NamesNoWeights(Mixin):
    def to_diff_dict(self) -> dict[str, Any]:
        # As an attribute, the key would be deleted before saving.
        return super().to_diff_dict() | {WEIGHTS_KEY: _NOTICE}  # type: ignore[misc]
