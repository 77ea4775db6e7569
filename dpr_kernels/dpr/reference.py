"""The DPR op in plain PyTorch: the definition that every kernel is tested against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dpr_kernels.dispatch.torch_compat import is_tracing
from dpr_kernels.dpr.autocast import without_autocast
from dpr_kernels.dpr.operands import NORM_EPS, Options, Params, left_padding


def _depthwise_conv(x: Tensor, weight: Tensor, options: Options) -> Tensor:
    # Shifted sums, not conv1d: they take any batch axes, and cuDNN would round fp32 to TF32 by default.
    length, width = x.shape[-2] - options.history, weight.shape[-1]
    left = left_padding(width, options.causal)
    padded = F.pad(x, (0, 0, left, width - 1 - left))[..., options.history :, :]
    z = padded[..., :length, :] * weight[:, 0, 0]
    for tap in range(1, width):
        z = z + padded[..., tap : tap + length, :] * weight[:, 0, tap]
    return z


def _gelu(h: Tensor) -> Tensor:
    if is_tracing():  # the ONNX exporter that builds on it has no erfc
        return F.gelu(h)
    # F.gelu's 1 + erf loses every digit for h under -5, and the normalisation would magnify that.
    return 0.5 * h * torch.erfc(h * -(0.5**0.5))


def _keep_largest(logits: Tensor, k: int) -> Tensor:
    # By rank, as `topk` does not say which of equal values it takes. A NaN has rank 0, and so stays.
    own, other = logits[..., None], logits[..., None, :]
    index = torch.arange(logits.shape[-1], device=logits.device)
    rank = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1)
    return logits.masked_fill(rank >= k, -torch.inf)


def reference(
    x: Tensor, mask: Tensor | None, params: Params[Tensor], options: Options
) -> tuple[Tensor, Tensor]:
    """Return y in x's dtype and the routing weights. All arithmetic is in at least fp32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    new = slice(options.history, None)
    with without_autocast(x):
        wide = x.to(dtype) if mask is None else torch.where(mask[..., None], x.to(dtype), 0.0)
        branches = [_depthwise_conv(wide, weight.to(dtype), options) for weight in params.conv_weights]
        if params.conv_biases:
            branches = [z + bias.to(dtype) for z, bias in zip(branches, params.conv_biases, strict=True)]
        proj_bias = None if params.proj_bias is None else params.proj_bias.to(dtype)
        context = _gelu(F.linear(torch.cat(branches, -1), params.proj_weight.to(dtype), proj_bias))
        if mask is not None:  # a padded token's context may be zero, where second derivatives are not finite
            context = torch.where(mask[..., new, None], context, 1.0)

        centroids = F.normalize(params.centroids.to(dtype), dim=-1, eps=NORM_EPS)
        cosines = F.linear(F.normalize(context, dim=-1, eps=NORM_EPS), centroids)
        logits = params.tau.to(dtype).reshape(()) * cosines
        routing = (logits if options.top_k is None else _keep_largest(logits, options.top_k)).softmax(-1)

        gain = 1 + params.gamma.to(dtype).reshape(()) * (routing @ params.basis.to(dtype))
        y = (gain * wide[..., new, :]).to(x.dtype)  # gain first: y takes its layout, contiguous as a kernel's
        if mask is None:
            return y, routing
        real = mask[..., new, None].contiguous()
        return torch.where(real, y, x[..., new, :]), torch.where(real, routing, 0.0)
