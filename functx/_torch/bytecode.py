"""Which variables and attributes a function reads, as its bytecode shows."""

import dis
from functools import lru_cache
from types import CodeType

_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
_ENDS = ("STORE_", "POP_", "RETURN_", "YIELD_", "JUMP_", "FOR_ITER")  # of an expression
_ADDS = ("append", "appendleft", "extend", "add")


@lru_cache(maxsize=4096)
def names_read(code: CodeType) -> frozenset[str]:
    """The names that `code` loads for more than their own update, as in `n += 1` or `log.append`.

    A spelling that it does not know counts as a read.
    """
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    own = {
        step.argval
        for at, step in enumerate(steps)
        if step.opname in _LOADS and not _only_updates(steps, at)
    }
    return frozenset(own).union(*[names_read(x) for x in code.co_consts if type(x) is CodeType])


def _only_updates(steps: list[dis.Instruction], at: int) -> bool:
    first, second = (*steps[at + 1 : at + 3], steps[at])[:2]
    if first.opname in _LOADS[2:]:
        return first.argval in _ADDS
    is_one_key = first.opname.startswith("LOAD_") and not isinstance(first.argval, tuple)
    if is_one_key and (
        second.opname == "STORE_SUBSCR" or (second.opname, second.arg) == ("COPY", 2)
    ):
        return True  # `table[key] = ...` or `table[key] += ...`
    end = next((n for n in range(at, len(steps)) if steps[n].opname.startswith(_ENDS)), at)
    store = steps[at].opname.replace("LOAD", "STORE"), steps[at].argval
    # A copy of the new value is used, as in `(n := n + 1)`.
    return (steps[end].opname, steps[end].argval) == store and steps[end - 1].opname != "COPY"
