"""Every operator of torch's OpInfo database under stacks of transforms, against finite differences.

    python -m tests.portable.census [OPERATOR ...] [--samples N] [--share X] [--shard I/N]

Prints the stacks (see `stacks.py`) that are wrong or raise, with and without `transformable`, and
then the counts. Fails if functx has any operator wrong, or more than `MOST_RAISING` that raise.
"""

import argparse
import multiprocessing
import random
import sys
import time
import warnings
from collections import defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import torch

from functx import transformable
from functx._portable.rules import BODIES, RULES
from tests.portable.stacks import (
    DOUBLE,
    ORIGIN,
    STACKS,
    Curve,
    faults,
    gap,
    is_right,
    rules_met,
    run,
    true_derivatives,
)

MOST_RAISING = 20
MOST_INPUTS, MOST_OUTPUTS = 600, 4000  # numbers in a small sample
_STEPS = 1e-6 * torch.eye(2, dtype=DOUBLE)
SIDES = {"torch": lambda f: f, "functx": transformable}


class Report(NamedTuple):
    """What was found for one operator."""

    name: str
    samples: int  # how many were compared
    faults: dict  # by side, then by "wrong" or "raises", then by stack: the first sample and error
    seconds: float


@cache
def operators():
    """The differentiable operators by name."""
    with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {
        op.full_name: op
        for op in op_db
        if op.supports_autograd
        and op.name != "normal"  # A draw is meant to count as a constant.
        and DOUBLE in op.supported_dtypes("cpu") & op.supported_backward_dtypes("cpu")
    }


def curves(name, limit=None):
    """The small samples of an operator that have a derivative, with their true derivatives."""
    op = operators()[name]
    torch.manual_seed(0)
    samples = list(enumerate(op.sample_inputs("cpu", DOUBLE, requires_grad=True)))
    random.Random(0).shuffle(samples)
    found = 0
    for number, sample in samples:
        call = partial(_call, op, sample)
        f = Curve(call, (sample.input, *sample.args), sample.kwargs)
        if found != limit and 0 < f.size <= MOST_INPUTS and (wanted := _truth(f)):
            found += 1
            yield number, f, wanted


def _call(op, sample, /, *args, **kwargs):
    """OpInfo's wrappers keep a matrix Hermitian or triangular, and drop an arbitrary phase."""
    return sample.output_process_fn_grad(op.gradcheck_wrapper(op.op, *args, **kwargs))


def _truth(f):
    """None at a kink, unless `.backward()` happens to give the mean of both sides."""
    try:
        y = f.outputs(ORIGIN)
        if not (0 < len(y) <= MOST_OUTPUTS and y.isfinite().all() and y.equal(f.outputs(ORIGIN))):
            return None
        wanted = true_derivatives(f)
        if "r" not in wanted:
            return None
        one_sided = torch.stack([f(step) - f(ORIGIN) for step in _STEPS], -1) / _STEPS.max()
        if not is_right("a", run("a", f), wanted["r"]) and gap(one_sided, wanted["r"]) > 1e-3:
            return None
    except (RuntimeError, ValueError, IndexError):  # The curve leaves the operator's domain.
        return None
    return wanted


def examine(name, samples=None, sides=tuple(SIDES)):
    """The `Report` on up to `samples` samples of an operator, the same ones each time."""
    start, count = time.process_time(), 0
    by_side = {side: defaultdict(dict) for side in sides}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, f, wanted in curves(name, samples):
            count, differs, found = count + 1, bool(rules_met(f)), None
            for side in sides:
                if found is None or differs:  # With no rule, both sides run the same operators.
                    found = list(faults(SIDES[side](f), wanted))
                for kind, stack, error in found:
                    by_side[side][kind].setdefault(stack, f"sample {number} {error}")
    return Report(name, count, by_side, time.process_time() - start)


def _examine_apart(name, samples, sides):
    """`examine` in a process of its own, because some of torch's kernels crash theirs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(examine, name, samples, sides).result()
        except BrokenProcessPool:
            pass
    if len(sides) == 1:
        return Report(name, 0, {sides[0]: {"raises": {"r": "the process crashed"}}}, 0)
    each = [_examine_apart(name, samples, [side]) for side in sides]
    return each[-1]._replace(faults={k: v for report in each for k, v in report.faults.items()})


def _chosen(share):
    """The operators that are named like one with a rule, and a seeded share of the rest."""
    mended, draws = {func.__name__ for func in [*RULES, *BODIES]}, random.Random(0)
    return [
        name
        for name, op in operators().items()
        if draws.random() < share or {op.aten_name, op.name.rpartition(".")[2]} & mended
    ]


def _show(report, verbose):
    for side, kinds in report.faults.items():
        for kind, stacks in kinds.items():
            print(f"{report.name}: {side} {kind}: {' '.join(sorted(stacks, key=STACKS.index))}")
            for detail in dict.fromkeys(stacks.values()) if verbose else ():
                print(f"    {detail.splitlines()[0]}")
    if verbose:
        print(f"{report.name}: {report.samples} samples, {report.seconds:.1f} s")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="all by default")
    parser.add_argument("--samples", type=int, help="at most so many for each operator")
    parser.add_argument("--share", type=float, default=1, help="of the operators with no rule")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="every Nth operator")
    parser.add_argument("--side", choices=SIDES, help="both by default")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--verbose", action="store_true", help="print the errors and the times")
    options = parser.parse_args()
    if unknown := set(options.names) - set(operators()):
        parser.error(f"OpInfo has no differentiable {', '.join(sorted(unknown))}")
    shard, shards = map(int, options.shard.split("/"))
    names = (options.names or _chosen(options.share))[shard - 1 :: shards]
    sides = [options.side] if options.side else list(SIDES)

    torch.set_num_threads(1)
    examine("sin", 1)  # loads what torch loads lazily, once for all processes
    reports = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        work = partial(_examine_apart, samples=options.samples, sides=sides)
        for report in pool.map(work, names):
            _show(report, options.verbose)
            reports.append(report)

    print(
        f"\ntorch {torch.__version__}: {sum(r.samples for r in reports)} samples of "
        f"{sum(r.samples > 0 for r in reports)} operators, {len(STACKS)} stacks, "
        f"{sum(r.seconds for r in reports):.0f} s of CPU"
    )
    failed = False
    for side in sides:
        wrong = sum("wrong" in r.faults[side] for r in reports)
        raising = sum(set(r.faults[side]) == {"raises"} for r in reports)
        print(f"{side}: {wrong} wrong, {raising} more raise")
        failed |= side == "functx" and (wrong > 0 or raising > MOST_RAISING)
    return failed


if __name__ == "__main__":
    sys.exit(main())
