"""The calls that the census makes of an operator, from the samples of torch's OpInfo database."""

import copy
import inspect
import itertools
import math
import random
import warnings
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from functx._core.pytree import tree_map
from tests.portable.stacks import DOUBLE, STACKS, Curve, is_hermitian, is_wide, tensors_in

COMPLEX = torch.complex128
SMALL = 600  # numbers in a sample; a larger one is taken where there is no other
# Two are stops, two read unset memory, a draw counts as a constant, and the last need a GPU.
_LEFT_OUT = ("detach", "item", "empty", "resize_", "normal", "jiterator")

_AT_POINTS = ("r", "f", "rr", "jg", "gj", "jj", "ggg", "gjg")
_IN_MIXES = ("v", "vw", "vg", "vG", "vJ", "gv", "jv", "vGg", "vjg")
_IN_LAYOUTS = ("vw", "wv", "vG", "vJ", "Ggv")
_IN_BRIEF = ("g", "j", "Gg", "Jg", "gj", "vG")

# Each makes a special point from a tensor.
POINTS = {
    "zeros": torch.zeros_like,
    "ones": torch.ones_like,
    "minus ones": lambda x: -torch.ones_like(x),
    "some zeros": lambda x: x * (torch.rand(x.shape) < 0.6),
    "one zero": lambda x: x * (torch.arange(x.numel()).view(x.shape) != x.numel() // 2),
    "ties": lambda x: torch.randint(1, 4, x.shape).to(x.dtype),
    "negative integers": lambda x: -torch.randint(1, 4, x.shape).to(x.dtype),
    "equal rows": lambda x: x.narrow(-min(x.ndim, 2), 0, 1).expand_as(x) if x.ndim else x,
    "identity": lambda x: torch.eye(*x.shape[-2:]).to(x).expand_as(x) if x.ndim > 1 else x / x / 2,
}


class Trial(NamedTuple):
    """A call, and the stacks to run on it."""

    label: str
    curve: Curve
    stacks: tuple[str, ...]
    size: int = 2  # of a batch


@cache
def operators():
    """By name, the operators that take float64 or complex128, with a derivative or without."""
    with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    found = {
        op.full_name: op
        for op in op_db
        if {DOUBLE, COMPLEX} & op.supported_dtypes("cpu")
        and not op.name.removeprefix("new_").startswith(_LEFT_OUT)
    }
    found["__setitem__"] = copy.copy(found["__getitem__"])  # OpInfo lacks it.
    found["__setitem__"].op = _assigned
    return found


def _assigned(x, index):
    y = x * x
    y[index] = x[index].sin() * torch.arange(x[index].numel()).view(x[index].shape).cos()
    return y


class _Sample:
    def __init__(self, op, number, sample, change=lambda x: x):
        self.op, self.number, self.sample = op, number, sample
        self.arguments = tree_map(change, ((sample.input, *sample.args), sample.kwargs))
        self.tensors = tensors_in(self.arguments)
        self.floats = [at for at, x in enumerate(self.tensors) if is_wide(x)]
        self.moving = [at for at in self.floats if self.tensors[at].requires_grad] or self.floats
        self.size = sum(self.tensors[at].numel() for at in self.floats)
        first = self.tensors[self.floats[0]] if self.floats else torch.ones(())
        self.is_telling = all(x.numel() for x in self.tensors) and min(first.shape[-2:] or [1]) > 1

    def trial(self, label, stacks, size=2, moving=None, batched=None, point=None, **options):
        """`moving` and `batched` are positions in `tensors`, and so are the keys of `point`."""
        moving, new = moving or self.moving, {}
        for at, x in enumerate(self.tensors):
            y = point[at](x.detach()) if point and at in point else x.detach()
            new[id(x)] = y.clone().requires_grad_(at in moving)
        args, kwargs = tree_map(lambda x: new.get(id(x), x), self.arguments)
        curve = Curve(
            options.pop("call", partial(self.wrapped, self.op.op)),
            args,
            kwargs,
            batched and [new[id(self.tensors[at])] for at in batched],
            hermitian=any(is_hermitian(self.tensors[at]) for at in self.floats),
            **options,
        )
        return Trial(f"sample {self.number}, {label}, moving {moving}", curve, stacks, size)

    def wrapped(self, function, /, *args, **kwargs):
        """OpInfo's wrappers keep a matrix Hermitian or triangular, and drop an arbitrary phase."""
        result = self.op.gradcheck_wrapper(function, *args, **kwargs)
        return self.sample.output_process_fn_grad(result)


def _wide_scalar(x):
    return x.double() if isinstance(x, Tensor) and x.dtype == torch.float32 and not x.ndim else x


def _as_tensor(x):
    return torch.tensor(x, dtype=DOUBLE) if isinstance(x, float) and math.isfinite(x) else x


def _samples(op, dtype, change=_wide_scalar):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    given = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd)
    samples = [_Sample(op, number, sample, change) for number, sample in enumerate(given)]
    samples = [s for s in samples if s.size]
    return [s for s in samples if s.size <= SMALL] or sorted(samples, key=lambda s: s.size)[:2]


def trials(name, limit, seed):
    """Up to `limit` samples as they are, and then each variation on a sample drawn by `seed`."""
    op, draws = operators()[name], random.Random(f"{name} {seed}")
    complex_samples = _samples(op, COMPLEX)
    samples = _samples(op, DOUBLE) or complex_samples
    sizes = {s.number: s.size for s in samples}
    numbered = [
        s
        for s in _samples(op, DOUBLE, _as_tensor)
        if s.size > sizes.get(s.number, SMALL * bool(sizes))
    ]
    for sample in draws.sample(numbered, min(len(numbered), 2)):
        scalars = [at for at in sample.floats if not sample.tensors[at].ndim]
        yield sample.trial("tensors for numbers", ("g", "j"), moving=scalars)
    if not samples:
        return
    for sample in draws.sample(samples, min(len(samples), limit or len(samples))):
        yield sample.trial("as it is", STACKS)

    torch.manual_seed(seed)
    most = max(len(s.tensors) for s in samples)
    telling = [s for s in samples if s.is_telling] or samples
    fullest = [s for s in telling if len(s.tensors) == most] or telling
    draw = partial(draws.choice, telling)

    # A seeded draw would differ in a trace, and in another layout.
    is_seeded = inspect.isfunction(op.op) and "wrapper_set_seed" in op.op.__code__.co_names
    sample = draw()
    if not is_seeded:
        yield sample.trial("traced", ("l",))
    if complex_samples:
        yield draws.choice(complex_samples).trial("complex", _IN_BRIEF)
    if op.inplace_variant and (fitting := [s for s in telling if not s.sample.broadcasts_input]):
        sample = draws.choice(fitting)
        call, every = partial(sample.wrapped, op.inplace_variant), range(len(sample.tensors))
        yield sample.trial("in place", (*_IN_BRIEF, "vw"), batched=every, call=call)
    if any(word in name for word in ("cholesky", "eigvalsh", "hermitian", "sqrth")):
        for label, part in (("lower", torch.tril), ("upper", torch.triu)):
            for sample in fullest[:4]:
                point = dict.fromkeys(sample.moving, lambda x, part=part: part(x) + x / 9)
                yield sample.trial(f"mostly {label}", _IN_BRIEF, point=point, call=op.op)
    sample = draws.choice(fullest)
    for at in sample.floats if len(sample.floats) > 1 else ():
        yield sample.trial("alone", ("g", "j", "gg", "jg", "gj"), moving=[at])

    # `cholesky_ex` returns what it has worked out so far if its matrix is not positive definite.
    for label, point in POINTS.items() if name != "linalg.cholesky_ex" else ():
        sample = draw()
        yield sample.trial(label, _AT_POINTS, point=dict.fromkeys(sample.moving, point))
        if len(sample.moving) > 1:
            at, moving = draws.choice(sample.moving), _some(sample.moving, draws)
            yield sample.trial(f"{label} in {at}", _AT_POINTS, moving=moving, point={at: point})

    count = len(fullest[0].tensors)
    for batched in _mixes(count) * (2 if count == 1 else 1):
        sample = draws.choice([s for s in fullest if len(s.tensors) == count])
        size = draws.choice([n for x in sample.tensors for n in x.shape if 1 < n < 9] or [3])
        moving = draws.choice([sample.moving, _some(sample.moving, draws)])
        label = f"{size} examples of {batched}"
        yield sample.trial(label, _IN_MIXES, size, moving, batched)
        if not is_seeded and any(x.ndim > 1 for x in sample.tensors):
            dim = 1 if name.startswith("nn.") else -2  # channels last, or LAPACK's columns
            label = f"{label}, dim {dim} innermost"
            yield sample.trial(label, _IN_LAYOUTS, size, None, batched, innermost=dim)


def _some(positions, draws):
    return sorted(draws.sample(positions, draws.randint(1, len(positions))))


def _mixes(count):
    """Every choice of batched tensors. Of more than four: one, all but one, and all."""
    sizes = range(1, count + 1) if count <= 4 else (1, count - 1, count)
    return [list(mix) for size in sizes for mix in itertools.combinations(range(count), size)]
