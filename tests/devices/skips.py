"""The tests that cannot run under `--device`, by reason, as `fnmatch` patterns of their ids."""

from fnmatch import fnmatch

ON_ANY_DEVICE = {
    "uses the CPU's autocast; tests/devices/test_autocast.py has the device's": ["*autocast*"],
}

ON_THE_SIMULATED_DEVICE = {
    "the simulated device has no sparse layouts": [],
}


def reason_to_skip(test: str, device: str) -> str | None:
    """Why the test with this id cannot run on `device`, if it cannot."""
    if device == "cpu":
        return None
    table = ON_ANY_DEVICE | (ON_THE_SIMULATED_DEVICE if device == "sim" else {})
    reasons = (why for why, ids in table.items() if any(fnmatch(test, f"*{p}*") for p in ids))
    return next(reasons, None)
