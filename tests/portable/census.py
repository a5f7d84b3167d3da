"""Every operator of torch's OpInfo database under stacks of transforms, against finite differences.

    python -m tests.portable.census [OPERATOR ...] [--samples N] [--seed N] [--results FILE]

Prints the stacks (see `stacks.py`) that are wrong or raise in the trials (see `trials.py`), and
then the counts. Fails if any is wrong, or raises an error that is not functx's own where
`.backward()` runs.
"""

import argparse
import json
import multiprocessing
import random
import sys
import time
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from functx import transformable
from tests.portable.stacks import ORIGIN, faults, is_kink, run, true_derivatives
from tests.portable.trials import operators, trials

KINDS = ("wrong", "raises", "refuses", "known")
# The kind of fault that is left standing in an operator, and the trials in which it is.
_INDEX_REDUCE = [f"index_reduce.{kind}" for kind in ("amax", "amin", "mean", "prod")]
KNOWN = {
    # These raise torch's own error, for a shape that depends on a batch or a kernel that reads one.
    **dict.fromkeys(["__getitem__", "tensor_split"], ("raises", "examples")),
    **dict.fromkeys(["index_put", "narrow", "istft", "sparse.mm.reduce"], ("raises", "")),
    **dict.fromkeys(["to_sparse", "view_copy"], ("raises", "")),
    **dict.fromkeys(
        ["as_strided", "as_strided.partial_views", *_INDEX_REDUCE], ("raises", "in place")
    ),
    **dict.fromkeys(
        ["clamp", "masked_fill", "masked_scatter", "put", "scatter", "nn.functional.rrelu"],
        ("raises", "in place"),
    ),
    "__setitem__": ("raises", "examples"),
    **dict.fromkeys(
        ["linspace.tensor_overload", "logspace.tensor_overload"], ("raises", "complex")
    ),
    # Under `jacrev`, torch's backward pass checks the phases of complex vectors.
    **dict.fromkeys(["svd", "svd_lowrank", "pca_lowrank", "norm.nuc"], ("raises", "complex")),
    **dict.fromkeys(
        [f"linalg.{name}" for name in ("svd", "svdvals", "cond", "eigh", "norm", "matrix_norm")],
        ("raises", "complex"),
    ),
}
# `.backward()` is wrong through these, so it is no guide where differences do not settle.
NO_CONVENTION = {
    f"{name}_reduce.{end}" for name in ("scatter", "index") for end in ("amin", "amax")
}
NO_CONVENTION |= {"_segment_reduce.lengths", "_segment_reduce.offsets", "linalg.lstsq"}
NO_CONVENTION |= {"native_layer_norm", "native_batch_norm"}
NO_CONVENTION |= {"_native_batch_norm_legit", "_batch_norm_with_update"}


class Report(NamedTuple):
    """What was found for one operator."""

    name: str
    trials: int  # how many were compared
    faults: list  # the kind, the trial, the stacks and the first error
    seconds: float


def _truth(name, trial):
    """Empty where the call is undefined or random, or its curve leaves the operator's domain."""
    with suppress(RuntimeError, ValueError, IndexError, TypeError):
        y = trial.curve.outputs(ORIGIN)
        if len(y) and y.isfinite().all() and y.equal(trial.curve.outputs(ORIGIN)):
            trial.curve(ORIGIN)  # draws the mix outside the transforms
            return true_derivatives(trial.curve, trial.stacks, at_kinks=name not in NO_CONVENTION)
    return {}


def _is_kink(trial, failed):
    """Whether differences have settled by chance. Where they did not, the truth was torch's own."""
    settled = true_derivatives(trial.curve, trial.stacks)
    return all(stack in settled for _, stack, _ in failed) and is_kink(trial.curve)


def _backward_runs(f):
    with suppress(RuntimeError, TypeError):
        return run("a", f) is not None
    return False


def examine(name, options):
    """The `Report` on an operator, which the same options repeat."""
    start, count, found = time.process_time(), 0, []
    draws = random.Random(f"{name} {options.seed}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for trial in trials(name, options.samples, options.seed):
            if draws.random() >= options.share or not (wanted := _truth(name, trial)):
                continue
            count += 1
            f = trial.curve if options.plain else transformable(trial.curve)
            failed = list(faults(f, wanted, trial.size))
            if any(kind == "wrong" for kind, *_ in failed) and _is_kink(trial, failed):
                continue
            if failed and not _backward_runs(trial.curve):  # torch says that it has no derivative.
                failed = [(kind.replace("raises", "refuses"), *rest) for kind, *rest in failed]
            left, where = KNOWN.get(name, (None, ""))
            if where in trial.label:
                failed = [("known" if kind == left else kind, *rest) for kind, *rest in failed]
            for kind in KINDS:
                if errors := {stack: error for its, stack, error in failed if its == kind}:
                    found.append((kind, trial.label, " ".join(errors), next(iter(errors.values()))))
    return Report(name, count, found, time.process_time() - start)


def _examine_apart(name, options):
    """`examine` in a process of its own, because some of torch's kernels crash theirs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(examine, name, options).result()
        except BrokenProcessPool:
            return Report(name, 0, [("raises", "some trial", "", "the process crashed")], 0)


def _reports(names, options):
    """Those that `--results` holds, and then the rest as they are made."""
    path, kept = options.results, []
    if path and path.exists():
        kept = [Report(*json.loads(line)) for line in path.read_text().splitlines()]
    yield from (report for report in kept if report.name in names)
    done = {report.name for report in kept}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        work = partial(_examine_apart, options=options)
        for report in pool.map(work, [name for name in names if name not in done]):
            if path:
                with path.open("a") as file:
                    print(json.dumps(report), file=file)
            yield report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="all by default")
    parser.add_argument("--samples", type=int, help="at most so many as they are; all by default")
    parser.add_argument("--seed", type=int, default=0, help="draws the samples")
    parser.add_argument("--operators", type=int, help="so many, drawn by the seed")
    parser.add_argument("--share", type=float, default=1, help="of the trials")
    parser.add_argument("--plain", action="store_true", help="without transformable")
    parser.add_argument("--results", type=Path, help="a file to keep them in, and to resume from")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(operators()):
        parser.error(f"OpInfo has no {', '.join(sorted(unknown))}")

    torch.set_num_threads(1)
    # This loads what torch loads lazily, once for all processes.
    examine("sin", argparse.Namespace(samples=1, seed=0, share=1, plain=False))
    names, reports = options.names or list(operators()), []
    if options.operators:
        names = random.Random(options.seed).sample(names, options.operators)
    for report in _reports(names, options):
        reports.append(report)
        for kind, label, stacks, error in report.faults:
            print(f"{report.name} {kind}: {label}: {stacks}: {error.splitlines()[0]}", flush=True)

    counts = [sum(any(kind == f[0] for f in r.faults) for r in reports) for kind in KINDS]
    print(
        f"\ntorch {torch.__version__}: {sum(r.trials for r in reports)} trials of "
        f"{sum(r.trials > 0 for r in reports)} operators, {sum(r.seconds for r in reports):.0f} s"
        "\noperators: {} wrong, {} raise, {} refuse, {} have a known limit".format(*counts)
    )
    return counts[0] + counts[1] > 0


if __name__ == "__main__":
    sys.exit(main())
