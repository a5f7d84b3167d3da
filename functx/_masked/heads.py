"""Selecting outputs so that the backward pass skips the rest of a wide last layer.

Call `call_and_choose` where derivatives are recorded, that is inside the function given to `vjp` or
`grad`, and under any `vmap`s.

`f` runs in full, while a `TorchFunctionMode` notes a recipe for each tensor that comes from a
*head*, a matrix product with many columns, through a few rearrangements and elementwise steps.
The selected entries of an output that has a recipe are computed again from just the rows of the
weight that they need, with `F.embedding` and `F.linear`. The full product is then no part of
their graph, so eight logits cost an eight-wide backward pass. A mode that was entered outside the
call sees both products.

Anything else keeps the plain graph: another operation on the way (a softmax mixes the columns), an
in-place write, a hook, a custom Function, and a step under `no_grad`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from functx._core.arguments import split_aux
from functx._core.log import log_slow_path
from functx._masked.masks import Choice, Chosen, Mask, choose
from functx._masked.positions import take
from functx._masked.recipes import MIN_SAVING, MIN_WIDTH, RULES, Recipe, state_of
from functx._torch.constants import only_inlined
from functx._torch.questions import is_plain
from functx._torch.running import is_traced

_MAX_STEPS = 12  # A recipe keeps its operands alive, so a long elementwise loop is not followed.
_HOOKS = {Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__}  # type: ignore[union-attr]
_UNTRACKED_WRITES = {Tensor.data.__get__, Tensor.data.__set__}  # type: ignore[attr-defined]


def call_and_choose(
    f: Callable[[], Any], mask: Mask, has_aux: bool, prune: bool = True
) -> tuple[Chosen, list[Tensor], Any]:
    """What `mask` chooses in the output of `f()`, the selected values, and the aux or None."""
    if prune and mask is not None and not is_traced():
        with _Recorder() as recorder:
            result = f()
    else:
        recorder, result = None, f()
    output, aux = split_aux(result, has_aux)
    chosen = choose(output, mask)
    return chosen, [_selected(choice, recorder) for choice in chosen.choices], aux


def _selected(choice: Choice, recorder: "_Recorder | None") -> Tensor:
    leaf, positions = choice.leaf, choice.positions
    if recorder is None or positions is None or positions.numel() == 0:
        return take(leaf, positions)
    recipe, needed_width = recorder.recipe_of(leaf), positions.numel() * MIN_SAVING
    if recipe is None:
        if leaf.numel() >= max(needed_width, MIN_WIDTH):
            reason = "does not come from a wide linear layer by rearranging and elementwise steps"
            log_slow_path("the head is not pruned: %s %s", choice.name, reason)
    elif needed_width > recipe.width:
        log_slow_path("the head is not pruned: the mask selects too much of %s", choice.name)
    elif not recipe.holds():
        log_slow_path("the head is not pruned: a step to %s has a hook or a write", choice.name)
    else:
        return recipe.values_at(positions.flatten()).reshape(choice.shape)
    return take(leaf, positions)


class _Recorder(TorchFunctionMode):
    """Notes a recipe for each tensor that has one, for as long as the tensor lives."""

    def __init__(self) -> None:
        super().__init__()
        self.noted = WeakIdKeyDictionary()  # tensor -> (recipe, the tensor's state when made)
        self.gave_up = False

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or self.gave_up:
            return result
        rule = RULES.get(func)
        if rule is not None:
            # A result that is its own argument was either left alone or written to.
            if is_plain(result) and not any(result is arg for arg in args):
                recipe = rule(self.recipe_of, func, args, kwargs, result)
                recorded = recipe is not None and torch.is_grad_enabled() and result.requires_grad
                if recipe is not None and recorded and recipe.steps <= _MAX_STEPS:
                    self.noted[result] = recipe, state_of(result)
        elif func in _HOOKS and args[0] in self.noted:
            self.noted[args[0]][0].hooked = True
        elif func in _UNTRACKED_WRITES:  # From now on, any tensor may change unseen.
            self.noted.clear()
            self.gave_up = True
        return result

    def recipe_of(self, x: object) -> Recipe | None:
        """The recipe of `x`, unless `x` has changed since it was made."""
        if not (self.noted and isinstance(x, Tensor) and x in self.noted):
            return None
        recipe, state = self.noted[x]
        return recipe if state == state_of(x) else None
