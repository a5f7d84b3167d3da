"""The plain spellings: a Python loop over segments, with torch's own reduction of each."""

import math

import torch

EMPTY = {"prod": 1, "max": -math.inf, "logsumexp": -math.inf, "min": math.inf}
EMPTY |= {"argmax": -1, "argmin": -1}


def over_lines(f, data, ids, dim):
    """`f` on each 1-D line of `data` along `dim`, with its ids."""
    data = data.movedim(dim, -1)
    ids = ids.expand(data.shape) if ids.ndim == 1 else ids.movedim(dim, -1)
    if data.ndim == 1:
        return f(data, ids)
    lines = [f(x, i) for x, i in zip(data.flatten(0, -2), ids.flatten(0, -2), strict=True)]
    return torch.stack(lines).unflatten(0, data.shape[:-1]).movedim(-1, dim)


def members(ids, segment):
    return [at for at in range(len(ids)) if ids[at] == segment]


def segment_reduce(
    data, ids, reduce, num_segments, *, dim=0, ignore_index=None, fill_value=None, correction=1
):
    def one(x, at):
        if len(at) <= (max(correction, 0) if reduce in ("var", "std") else 0):
            value = EMPTY.get(reduce, 0) if fill_value is None else fill_value
            return torch.tensor(value, dtype=torch.int64 if "arg" in reduce else x.dtype)
        values = x[at]
        if "arg" in reduce:
            return torch.tensor(at)[getattr(values, reduce)()]
        if reduce in ("var", "std"):
            variance = values.var(correction=correction)
            if reduce == "std" and variance == 0:
                return values.std(correction=correction)
            # The third derivative of `torch.std` raises.
            return variance if reduce == "var" else variance.sqrt()
        if reduce == "prod":  # The higher derivatives of `torch.prod` fail at zeros.
            return math.prod(values.unbind())
        return getattr(values, {"max": "amax", "min": "amin"}.get(reduce, reduce))(0)

    def line(x, ids):
        groups = [[] if s == ignore_index else members(ids, s) for s in range(num_segments)]
        return torch.stack([one(x, at) for at in groups])

    return over_lines(line, data, ids, dim)


def segment_softmax(data, ids, num_segments, *, dim=0, ignore_index=None):
    def line(x, ids):
        y = [torch.zeros_like(x[0])] * len(x)
        for s in set(range(num_segments)) - {ignore_index}:
            at = members(ids, s)
            if not (x[at] == -math.inf).all():
                for position, value in zip(at, x[at].softmax(0), strict=True):
                    y[position] = value
        return torch.stack(y)

    return over_lines(line, data, ids, dim)
