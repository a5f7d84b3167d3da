"""`while_loop`.

The carry goes on with the live samples, of which those that have stopped are copies. So a step
needs no selection unless a sample stops, and a counter that the live ones share stays unbatched.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor

from functx._control.forms import check_same_form, select
from functx._control.masking import Mask
from functx._control.predicates import as_predicate, check_arguments, levels_of, votes_on
from functx._core.agreement import require_all_present
from functx._core.checks import describe
from functx._core.eager import uncompiled
from functx._torch.control import has_values

_NAMES = "the carry", "the result of body_fn"


def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Sequence[Any]], carry: Sequence[Any]
) -> tuple[Any, ...]:
    """A `while` under which the samples of a `vmap` stay together.

    Plain spelling: `while cond_fn(*carry): carry = body_fn(*carry)`, and then `tuple(carry)`. Under
    `vmap` it steps until the last sample has stopped, and the extra steps give the others no NaN,
    no error and no derivative. It has both modes of derivative, at any order.

    Examples:
        >>> def root(a):
        ...     def is_far(x, steps):
        ...         return abs(x * x - a) > 1e-6 * a
        ...     return while_loop(is_far, lambda x, steps: ((x + a / x) / 2, steps + 1), (a, 0))
        >>> torch.vmap(torch.func.grad(root, has_aux=True))(torch.tensor([4.0, 25.0, 100.0]))
        (tensor([0.2500, 0.1000, 0.0500]), tensor([4, 6, 7]))

    Args:
        cond_fn: Takes the carry, and returns a boolean or a tensor of one element.
        body_fn: Takes the carry, and returns the next as a tuple. Both may close over any tensors.
        carry: A tuple of trees. A Python number in it becomes a tensor where the samples differ.

    Raises:
        TypeError: If a function is not callable, or a carry is no tuple or list.
        ValueError: If `cond_fn` does not return one element. Where `vmap` batches that, also if the
            carry changes its structure, shape or dtype, or if a step that not all samples take
            writes to a tensor that it did not make.
    """
    check_arguments({"cond_fn": cond_fn, "body_fn": body_fn}, "carry", carry)
    return uncompiled(_loop)(cond_fn, body_fn, tuple(carry))


def _loop(cond_fn: Any, body_fn: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
    mask: Mask | None = None
    stopped = carry  # Once there is a mask: for the samples that it masks, their last carry.

    def call(f: Callable[..., Any]) -> Any:
        return f(*carry) if mask is None else mask.call(f, carry)

    while True:
        goes_on = as_predicate(call(cond_fn), "the result of cond_fn")
        if is_batched := bool(levels_of(goes_on)):
            _check_readable(goes_on)
            require_all_present()  # The garbage of one that has left may never stop.
        stand_in, stops = votes_on(goes_on)
        if stand_in is None or stops is not None:
            stopped = carry if mask is None else select(mask.live, carry, stopped, _NAMES)
            if stand_in is not None and mask is not None:
                goes_on = mask.live & goes_on
                stand_in = votes_on(goes_on).true
            if stand_in is None:
                return stopped
            mask = Mask(cast(Tensor, goes_on), stand_in)
        if not isinstance(following := call(body_fn), tuple | list):
            raise TypeError(
                f"body_fn must return the carry as a tuple, got {describe(following)}; for a carry "
                "of one value, return (x,)"
            )
        if is_batched or mask is not None:
            check_same_form(carry, tuple(following), _NAMES)
        carry = tuple(following)


def _check_readable(flag: Any) -> None:
    if not has_values(flag):
        raise ValueError(
            "while_loop must read its condition, which has no values in a trace such as that of "
            "linearize, or on the meta device; use jvp, or scan with a fixed length"
        )
