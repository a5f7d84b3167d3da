"""Selecting outputs so that the backward pass skips the rest of a wide last layer.

`call_and_select(f, mask)` equals `select(f(), mask)`. Call it where derivatives are recorded,
that is inside the function given to `vjp` or `grad`, and under any `vmap`s:

    vjp(lambda params: call_and_select(lambda: model(params, x), mask)[0], params)

`f` runs in full, while a `TorchFunctionMode` notes a recipe for each tensor that comes from a
*head*, a matrix product with many columns, through a few rearrangements and elementwise steps.
The selected entries of an output that has a recipe are computed again from just the rows of the
weight that they need, with `F.embedding` and `F.linear`. The full product is then no part of
their graph, so eight logits cost an eight-wide backward pass. A mode that was entered outside the
call sees both products.

Anything else keeps the plain graph: another operation on the way (a softmax mixes the columns), an
in-place write, a hook, a custom Function, a step under `no_grad`, and the compiler.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from functx._core.checks import describe
from functx._core.pytree import Tree
from functx._masked.masks import Choice, Chosen, Mask, choose
from functx._masked.positions import take
from functx._masked.recipes import RULES, Recipe, is_plain, state_of
from functx._torch.running import is_traced

_MIN_SAVING = 4  # Prune when the head is this many times wider than the selection.
_MAX_STEPS = 12  # A recipe keeps its operands alive, so a long elementwise loop is not followed.
_HOOKS = {Tensor.register_hook, Tensor.retain_grad, Tensor.grad_fn.__get__}  # type: ignore[union-attr]
_UNTRACKED_WRITES = {Tensor.data.__get__, Tensor.data.__set__}  # type: ignore[attr-defined]


def call_and_select(f: Callable[[], Any], mask: Mask, has_aux: bool = False) -> tuple[Tree, Any]:
    """`select(f(), mask)`, and the second thing that `f` returns if `has_aux`, or else None."""
    chosen, values, aux = call_and_choose(f, mask, has_aux)
    return chosen.tree(values), aux


def call_and_choose(
    f: Callable[[], Any], mask: Mask, has_aux: bool, prune: bool = True
) -> tuple[Chosen, list[Tensor], Any]:
    """`call_and_select`, with the selected outputs as a list."""
    recorder = _Recorder() if prune and mask is not None and not is_traced() else None
    if recorder is None:
        output = f()
    else:
        with recorder:
            output = f()
    if has_aux and not (isinstance(output, tuple) and len(output) == 2):
        raise TypeError(
            f"with has_aux=True, f must return a tuple (output, aux), got {describe(output)}"
        )
    output, aux = output if has_aux else (output, None)
    chosen = choose(output, mask)
    return chosen, [_selected(choice, recorder) for choice in chosen.choices], aux


def _selected(choice: Choice, recorder: "_Recorder | None") -> Tensor:
    if recorder is not None and choice.positions is not None:
        recipe = recorder.recipe_of(choice.leaf)
        count = choice.positions.numel()
        if recipe is not None and 0 < count * _MIN_SAVING <= recipe.width and recipe.holds():
            return recipe.entries(choice.positions.flatten()).reshape(choice.shape)
    return take(choice.leaf, choice.positions)


class _Recorder(TorchFunctionMode):
    """Notes a recipe for each tensor that has one, for as long as the tensor lives."""

    def __init__(self) -> None:
        super().__init__()
        self.noted = WeakIdKeyDictionary()  # tensor -> (recipe, the tensor's state when made)
        self.gave_up = False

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
            fresh = is_plain(result) and not any(result is arg for arg in args)
            if fresh and torch.is_grad_enabled() and result.grad_fn is not None:
                recipe = rule(self.recipe_of, func, args, kwargs, result)
                if recipe is not None and recipe.steps <= _MAX_STEPS:
                    self.noted[result] = recipe, state_of(result)
        elif func in _HOOKS and args[0] in self.noted:
            self.noted[args[0]][0].hooked = True
        elif func in _UNTRACKED_WRITES:  # From now on, any tensor may change unseen.
            self.noted.clear()
            self.gave_up = True
        return result

    def recipe_of(self, x: object) -> Recipe | None:
        """The recipe of `x`, unless `x` has changed since it was made."""
        if not isinstance(x, Tensor) or x not in self.noted:
            return None
        recipe, state = self.noted[x]
        return recipe if state == state_of(x) else None
