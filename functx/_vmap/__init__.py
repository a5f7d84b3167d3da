"""`vmap` for any function, and the schedule that it shares with the per-sample transforms."""

from functx._vmap.carried import Carried
from functx._vmap.interruption import Interruption
from functx._vmap.pieces import Piece, Rows, Task, count_of, joined, order_of, together
from functx._vmap.randomness import Randomness, check_randomness
from functx._vmap.schedule import Schedule
from functx._vmap.setbacks import Setbacks
from functx._vmap.transform import vmap
from functx._vmap.watcher import Watcher

__all__ = [
    "Carried",
    "Interruption",
    "Piece",
    "Randomness",
    "Rows",
    "Schedule",
    "Setbacks",
    "Task",
    "Watcher",
    "check_randomness",
    "count_of",
    "joined",
    "order_of",
    "together",
    "vmap",
]
