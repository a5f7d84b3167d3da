"""`transformable`, and its mode, which runs each operator by its rule."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from functx._core.checks import check_callable, named_after
from functx._portable.applying import apply_rules
from functx._portable.custom_functions import apply_custom_function
from functx._portable.followers import FOLLOWERS, Follower
from functx._portable.scripts import call_script
from functx._torch.constants import only_inlined
from functx._torch.redirecting import Redirection
from functx._torch.spellings import is_mode_on

_P = ParamSpec("_P")
_R = TypeVar("_R")


def transformable(f: Callable[_P, _R], /) -> Callable[_P, _R]:
    """Give `f` its true derivatives under every stack of transforms.

    Plain spelling: `f`. `torch.func` is silently wrong through some operators, such as `LayerNorm`,
    `slogdet`, `solve` and `cdist`, and raises in others, such as attention and recurrent layers.
    Inside the result these are spelled in operators that every transform gets right.

    Examples:
        >>> import torch
        >>> matrices = torch.tensor([[[1.0, 2.0], [0.0, 1.0]]])
        >>> torch.vmap(torch.func.jacfwd(transformable(torch.logdet)))(matrices)
        tensor([[[ 1.,  0.],
                 [-2.,  1.]]])
        >>> lstm = torch.nn.LSTM(3, 4)
        >>> last_output = transformable(lambda x: lstm(x)[0][-1])
        >>> torch.vmap(torch.func.jacfwd(last_output))(torch.ones(8, 5, 3)).shape
        torch.Size([8, 4, 5, 3])

    Args:
        f: A function or a module.

    Raises:
        TypeError: If `f` is not callable.
    """
    check_callable(f, "transformable")

    def portable(*args: Any, **kwargs: Any) -> Any:  # The compiler cannot trace `_P.args`.
        with seeing_hidden_calls():
            if is_mode_on(PortableKernels):
                return f(*args, **kwargs)
            with PortableKernels():
                return f(*args, **kwargs)

    return named_after(f, portable)


def seeing_hidden_calls() -> AbstractContextManager[None]:
    """Let `PortableKernels` reach what torch shows to no mode: `Function.apply` and TorchScript."""
    return nullcontext() if is_dynamo_compiling() else _REDIRECTION


class PortableKernels(TorchFunctionMode):
    """Applies the rules. The Transformer layers leave their fast path whenever any mode is on."""

    def __init__(self) -> None:
        super().__init__()
        self.followers: dict[type[Follower], Follower] = {}

    @only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in FOLLOWERS:
            for kind in FOLLOWERS[func]:
                if kind not in self.followers and kind.starts_at(func, args, kwargs):
                    self.followers[kind] = kind()
        if not self.followers:
            return apply_rules(self, transformable, func, args, kwargs)
        run: Any = partial(apply_rules, self, transformable)
        for follower in self.followers.values():
            run = partial(follower.run, run)
        return run(func, args, kwargs)

    def again(self) -> "PortableKernels":
        """The mode for a checkpoint to run a part of `f` in again, under transforms of its own."""
        return PortableKernels()


_REDIRECTION = Redirection(
    PortableKernels, partial(apply_custom_function, transformable), call_script
)
