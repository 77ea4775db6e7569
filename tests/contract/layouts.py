"""Ways to hold the same values in memory. Every gap holds NaN, so a stray read shows."""

import torch


def _inside(tensor, shape, pick):
    view = pick(tensor.new_full(shape, torch.nan))
    return view.copy_(tensor)


def offset_by_one(tensor):
    return _inside(tensor, (tensor.numel() + 2,), lambda room: room[1:-1].view(tensor.shape))


def every_other(tensor):
    return _inside(tensor, (*tensor.shape, 2), lambda room: room[..., 0])


def sliced(tensor):
    """Rows are contiguous, but no axis can be merged with the next."""
    return _inside(
        tensor, [size + 3 for size in tensor.shape], lambda room: room[(slice(1, -2),) * room.dim()]
    )


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def axes_reversed(tensor):
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def negative_bit(tensor):
    """The memory holds the negated values, as that of `z.conj().imag` does."""
    return torch._neg_view(-tensor)


LAYOUTS = (offset_by_one, every_other, sliced, transposed, axes_reversed, negative_bit)


def with_incoming(layout):
    """For `assert_right(around=...)`: the op's incoming gradients reach it as `layout` makes them."""

    def around(op):
        def hooked(**call):
            result = op(**call)
            for output in result if isinstance(result, tuple) else (result,):
                if output.requires_grad:
                    output.register_hook(layout)
            return result

        return hooked

    return around
