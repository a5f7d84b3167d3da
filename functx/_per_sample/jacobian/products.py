"""Products of one parameter's Jacobian with a vector.

With `J = Σ_t l_t ⊗ r_t`, `J v = Σ_t l_tᵀ V r_t`, and `Σ_b w_b J_b` is the one matrix product
`Σ_bt (w_b l_bt) ⊗ r_bt` that an ordinary backward pass would take.
"""

import torch
from torch import Tensor

from functx._core.dtypes import cast
from functx._per_sample.jacobian.blocks import (
    Factors,
    entries,
    in_one_dtype,
    inner,
    may_work_in_place,
    of_samples,
    tiles_of_samples,
    widened,
)
from functx._per_sample.jacobian.squares import squared


def jvp(block: list[Factors] | Tensor, v: Tensor) -> Tensor:
    """`J @ v` as `[B, O]`, for a flat `v` of at least float32."""
    block = widened(block, v.dtype)
    if isinstance(block, Tensor):
        return block @ v.to(block.dtype)
    parts = []
    for term in block:
        left, right = term.left, term.right
        if term.is_lookup:
            product = v.view(term.weight_shape[1:])[left[..., 0]] * right
        elif _is_left_weighed(term):
            matrix = v.view(term.weight_shape).to(right.dtype)
            product = left * torch.einsum("bogtn,gmn->bogtm", right, matrix)
        else:
            matrix = v.view(term.weight_shape).to(left.dtype)
            product = torch.einsum("bogtm,gmn->bogtn", left, matrix) * right
        parts.append(product.sum((2, 3, 4)))
    return sum(parts[1:], parts[0])


def vjp(block: list[Factors] | Tensor, w: Tensor, into: Tensor | None = None) -> Tensor:
    """`into + Σ_bo w[b, o] * J[b, o]` as `[P]`, in the precision of `w`. It may use up `into`."""
    if isinstance(block, list) and block[0].cancels:
        for samples in tiles_of_samples(block):
            into = vjp(entries(of_samples(block, samples)), w[samples], into)
        assert into is not None
        return into
    block = widened(block, w.dtype)
    if isinstance(block, Tensor):
        rows, weights = block.flatten(0, 1), cast(w.flatten(), block.dtype)
        if into is None:
            return weights @ rows
        if into.dtype == rows.dtype and may_work_in_place([block, w, into]):
            return into.addmv_(rows.T, weights)
        return into + weights @ rows
    in_place = may_work_in_place([block, w, into])
    for term in sorted(block, key=lambda term: term.is_lookup):  # A lookup needs a sum to add to.
        into = _add_term(into, _weighed(term, w), in_place)
    assert into is not None
    return into


def square_sum(block: list[Factors] | Tensor, w: Tensor) -> Tensor:
    """`Σ_bo w[b, o] * |J[b, o]|²` as `[P]`, for a block that `guarded` has seen."""
    if isinstance(block, Tensor):
        return vjp(squared(widened(block, w.dtype)), w)
    term = widened(block, w.dtype)[0]
    if len(block) == 1 and not term.cancels:
        if term.is_lookup:  # A row is the sum S of its tokens' r, and |S|² = Σ_t r_t conj(S).
            sums = inner(term.left, term.left).to(term.right.dtype) @ term.right
            return vjp([Factors(term.left, (term.right * sums.conj()).real, term.height)], w)
        if term.tokens == 1:
            return vjp([term.map(squared)], w)
    result = None
    for samples in tiles_of_samples(block):
        result = vjp(squared(entries(of_samples(block, samples))), w[samples], result)
    assert result is not None
    return result


def _is_left_weighed(term: Factors) -> bool:
    """Whether `left` is the side that has the outputs or, with one output, the narrower side."""
    if term.lead[1] != 1 or term.is_lookup:
        return term.left.shape[1] != 1
    return term.left.shape[4] <= term.right.shape[4]


def _weighed(term: Factors, w: Tensor) -> Factors:
    """The factors of `Σ_o w[b, o] * J[b, o]`."""

    def weigh(side: Tensor) -> Tensor:
        if side.shape[1] == 1:
            return side * w[:, :, None, None, None]
        return torch.einsum("bo,bogtn->bgtn", w.to(side.dtype), side)[:, None]

    if _is_left_weighed(term):
        return Factors(weigh(term.left), term.right, term.height)
    return Factors(term.left, weigh(term.right), term.height)


def _add_term(into: Tensor | None, term: Factors, in_place: bool) -> Tensor:
    """`into + Σ_b J[b, 0]`."""
    left, right = (side[:, 0].transpose(0, 1).flatten(1, 2) for side in in_one_dtype(term))
    shape = term.weight_shape  # `left` is [G, B * T, M], and `right` is [G, B * T, N].
    in_place = in_place and (into is None or into.dtype == right.dtype)
    if term.is_lookup and in_place:
        table = right.new_zeros(shape[1:]) if into is None else into.view(shape[1:])
        return table.index_add_(0, left.flatten(), right[0]).flatten()
    if term.is_lookup:
        product = right.new_zeros(shape).scatter_add(1, left.expand(right.shape), right)
    elif in_place and into is not None:
        return into.view(shape).baddbmm_(left.mT, right).flatten()
    else:
        product = left[0].T @ right[0] if shape[0] == 1 else left.mT @ right
    return product.flatten() if into is None else into + product.flatten()
