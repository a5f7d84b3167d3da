"""Whether forward mode is running, asked so that the compiler gives the true answer."""

from functx._torch.running import in_forward_ad


def in_forward_pass() -> bool:
    """`in_forward_ad`. A trace reads that once, and so misses a `jvp` that it enters later."""
    return in_forward_ad()


# What `assume_constant_result` does, without loading the compiler: it calls the function as it
# traces, each time that it meets it.
in_forward_pass._dynamo_marked_constant = True  # type: ignore[attr-defined]
