"""A dimension of size 1 may carry any stride, and engines' views do."""

import torch


def with_odd_strides(call, stride):
    """The same call, with this stride on every dimension of size 1."""

    def odd(tensor):
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.as_strided(tensor.shape, [stride if size == 1 else step for size, step in steps])

    return call.replace(**{name: odd(each) for name, each in call.arguments.items() if isinstance(each, torch.Tensor)})
