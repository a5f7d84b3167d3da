"""Which kernels ran, for tests of a path that is chosen by size and logs nothing."""

from collections import Counter
from contextlib import contextmanager

import torch

from tests.default_device import only_on_the_cpu


@contextmanager
def operators_run():
    """After the block, a count of its operators by name, those inside others included."""
    only_on_the_cpu("counts the operators of a path that is tuned for the CPU")
    counts = Counter()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        yield counts
    counts.update(event.name.removeprefix("aten::") for event in profile.events())
