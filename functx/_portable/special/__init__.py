"""True derivatives at special points. Each follower here remembers where a tensor came from."""

from functx._portable.special import branches, repeated, vanishing  # noqa: F401
