"""Running a function on operators that every transform gets right."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from functx._core.checks import check_callable, named_after
from functx._portable.mode import PortableKernels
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
        if is_mode_on(PortableKernels):
            return f(*args, **kwargs)
        with PortableKernels():
            return f(*args, **kwargs)

    return named_after(f, portable)
