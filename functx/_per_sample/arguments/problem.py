"""One call of a transform: `f` at given parameters, as a function of one sample."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from functx._core import pytree
from functx._core.memory import check_fits
from functx._core.modes import is_autocast
from functx._core.pytree import Tree
from functx._per_sample.arguments import modules
from functx._per_sample.arguments.batch import Batch, as_params
from functx._per_sample.arguments.layout import Layout
from functx._per_sample.arguments.outputs import Outputs, kept, masked
from functx._per_sample.arguments.request import Request
from functx._torch.questions import can_read_graph, can_read_values, examples_of

SMALL = 2**16  # entries of a block that take less time to build than to factor


class Problem:
    """A request, and the parameters at which to answer it.

    Attributes:
        held: How many samples' Jacobians the caller holds at once, if more than a piece's.
        check: May refuse the outputs of `f` before any backward pass.
        layers: Those of `f` by path, if it is a module.
        places: Where that module holds the tensors that `params` replace.
    """

    def __init__(self, request: Request, params: Tree) -> None:
        f = request.f
        self.request, self.params, self.held = request, as_params(params, f), 1
        self.check: Callable[[Outputs], None] | None = None
        self.layers = [*f.named_modules(remove_duplicate=False)] if isinstance(f, nn.Module) else []
        leaves, skeleton = self.params
        self.places = modules.places_of(self.layers, params) if self.layers else []
        self.device = leaves[0].device
        self.layout = Layout(skeleton, [tuple(x.shape) for x in leaves], [x.dtype for x in leaves])
        # Factors are summed in float32, so in half precision they pay at any size.
        self.is_narrow = is_autocast(self.device) or any(x.itemsize < 4 for x in leaves)
        self.has_values = can_read_values(*leaves)
        splits = request.randomness != "same" or self.has_values  # A trace cannot repeat a draw.
        self.chunk_size = request.chunk_size if splits else None

    def evaluate(
        self, tracked: Sequence[Tensor], batch: Batch, sample: Sequence[Tensor], mode: Any
    ) -> tuple[Tensor, list[Tensor], Outputs]:
        """Run `f` in `mode` on one sample of `batch`, and mask its result."""
        request, mask, params = (
            self.request,
            self.request.mask,
            pytree.unflatten(self.params.skeleton, tracked),
        )
        if callable(mask):
            args, named = batch.arguments(sample)
            mask = mask(*args, **named)
        batched = modules.adds_batch_dim(request.f)
        with mode:
            own = [(x.unsqueeze(0) if batched else x).clone() for x in sample]  # `f` may write.
            args, named = batch.arguments(own)
            if isinstance(request.f, nn.Module):
                with modules.holding(self.places, params):
                    result = request.f(*args, **named)
            else:
                result = request.f(params, *args, **named)
        output, aux = kept(request, result, mask)
        if batched:
            output, aux = [pytree.tree_map(modules.without_batch_dim, x) for x in (output, aux)]
        return masked(request, output, aux, mask)

    def smallest(self, count: int) -> int:
        """The most entries of one of `count` samples' blocks that are not worth factoring."""
        return 0 if self.is_narrow else SMALL // max(self.held, count)

    def check_fits(
        self, shape: list[int], outputs: Outputs, batch: Batch, what: str, fix: str
    ) -> None:
        """Refuse a tensor of the Jacobian's type that the machine could never hold."""
        if can_read_graph():
            if self.has_values and (count := examples_of(*self.params.leaves, *batch.tensors)) > 1:
                shape = [count, *shape]  # There is one for each example of a `vmap`.
            needed = math.prod(shape) * outputs.dtype(self.params.leaves).itemsize
            check_fits(needed, self.device, f"{what} of shape {shape}", fix)
