"""Finding the rows whose bits are equal: the engine of `dedup` and `unique`.

A row is spread over one or more `[N, k]` integer tensors, its *words*. Sorting them is always
right. Hashing is faster when values repeat, and just as right, since every row is compared with
the member of its group. Everything here works on plain tensors.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from functx._core.memory import on_huge_pages

_SAMPLE_FROM = 2**14  # From this many rows on, a sample is cheaper than the answer.
HASH_FROM = 2**11  # Fewer words than this are sorted sooner than a table is set up.
_FEW_ROWS = 2**8  # `torch.unique` ranks this many rows sooner than their ties are broken.
_BLOCK = 2**17  # Words handled at a time, so that temporaries stay in the cache.
_WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Odd and without pattern, in their low 32 bits too. Each round of hashing takes the next.
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85, 0x27BB2EE667B0B0FD)

# From the positions of some rows to the permutation that puts them in order.
Arrange: TypeAlias = Callable[[Tensor], Tensor]


class Groups(NamedTuple):
    """A partition of N rows into U groups."""

    members: Tensor  # [U], the position of one row of each group
    inverse: Tensor  # [N], the group of each row


class Estimate(NamedTuple):
    """What a sample says about the rows."""

    distinct: int  # an estimate of U
    few_repeats: bool  # If true, it is all but certain that under a tenth of the rows repeat.


def as_words(x: Tensor) -> Tensor:
    """The bits of `[N, ...]` as `[N, k]` integers."""
    x = x.resolve_conj().resolve_neg()
    if x.is_complex():
        x = torch.view_as_real(x)
    return x.view(_WORD_TYPES[x.element_size()]).reshape(len(x), math.prod(x.shape[1:]))


def estimate_repeats(words: list[Tensor]) -> Estimate:
    """Look at about `32 * sqrt(N)` rows.

    Repeats are hardest to see when they come in pairs. If a tenth of the rows repeat in that way,
    such a sample holds about 100 pairs, so fewer than 50 is five standard deviations short.
    """
    total = len(words[0])
    if total < _SAMPLE_FROM:
        return Estimate(total, few_repeats=False)
    for count in (2**11, 32 * math.isqrt(total)):
        positions = _scattered(total, count, words[0].device)
        sample = _fingerprints([part.index_select(0, positions) for part in words])
        counts = torch.unique(sample, return_counts=True)[1]
        once, twice = int((counts == 1).sum()), int((counts == 2).sum())
        if once < len(sample) // 4:  # A glance is enough where most values come up again.
            break
    unseen = once * (once - 1) // (2 * (twice + 1))  # Chao's estimate
    few_repeats = len(sample) - len(counts) < 0.05 * len(sample) ** 2 / total
    return Estimate(min(len(counts) + unseen, total), few_repeats)


def find_groups(
    words: list[Tensor], estimate: Estimate, arrange: Arrange | None = None, narrow: bool = False
) -> Groups:
    """Group equal rows, in an order that depends on the data alone.

    `arrange` is a wish for that order. It is met when one round of hashing finds all the groups
    of a long input, which saves the caller a pass over the inverse. `narrow` allows an int32
    inverse, which is quicker to write and to read.
    """
    prints, rounds = _fingerprints(words), len(_MULTIPLIERS)
    members, inverse = _group_words(prints, estimate.distinct, arrange, narrow, rounds)
    if _is_single_word(words) or all(_match(part, members, inverse) for part in words):
        return Groups(members, inverse)
    return sorted_groups(words)  # Different rows share a fingerprint.


def sorted_groups(words: list[Tensor]) -> Groups:
    """Group equal rows by sorting. Groups come in order, and members are first occurrences."""
    total, device = len(words[0]), words[0].device
    words = [part for part in words if part.shape[1]] or [words[0].new_zeros(total, 1)]
    # It takes a few kernels on any device, where breaking ties takes some for each column.
    if total and not _is_single_word(words) and (total <= _FEW_ROWS or device.type != "cpu"):
        words = [torch.unique(torch.cat(words, 1), dim=0, return_inverse=True)[1][:, None]]
    ordered, order = words[0][:, 0].sort(stable=True)
    starts = torch.ones(total, dtype=torch.bool, device=device)
    torch.ne(ordered[1:], ordered[:-1], out=starts[1:])
    if not _is_single_word(words):
        _break_ties(words, order, starts)
    ranks = starts.cumsum(0).sub_(1)
    members = order if total == 0 or ranks[-1] == total - 1 else order[starts]
    return Groups(members, on_huge_pages(torch.empty_like(order)).scatter_(0, order, ranks))


def _break_ties(words: list[Tensor], order: Tensor, starts: Tensor) -> None:
    """Refine `order` and `starts` in place, by one column after another.

    Only runs that are still tied are touched, and columns on which all of those agree are skipped.
    """
    for part in words:
        while True:
            tied = (~(starts & starts.roll(-1))).nonzero()[:, 0]
            rows, runs = order[tied], starts[tied].cumsum(0)
            column = _first_disagreement(part, rows, runs[1:] == runs[:-1])
            if column is None:
                break
            values, by_value = part[rows, column].sort(stable=True)
            by_run = runs[by_value].sort(stable=True).indices
            values = values[by_run]
            order[tied] = rows[by_value[by_run]]
            starts[tied[1:]] |= values[1:] != values[:-1]
            part = part[:, column + 1 :]


def _first_disagreement(part: Tensor, rows: Tensor, same_run: Tensor) -> int | None:
    step = max(_BLOCK // max(len(rows), 1), 1)
    for start in range(0, part.shape[1] if len(rows) else 0, step):
        block = part[:, start : start + step].index_select(0, rows)
        differs = ((block[1:] != block[:-1]) & same_run[:, None]).any(0).nonzero()
        if len(differs):
            return start + int(differs[0])
    return None


def _group_words(
    words: Tensor, distinct: int, arrange: Arrange | None, narrow: bool, rounds: int
) -> Groups:
    """Group `[N]` integers. On the CPU, each slot of a hash table goes to one value, every word is
    looked up, and the values that got no slot are grouped in another round.
    """
    total = len(words)
    # A radix sort of narrow words beats a table that outgrows the cache.
    sort_wins = words.element_size() <= 4 and distinct > max(total // 4, 2**17)
    if sort_wins or not (words.is_cpu and HASH_FROM <= total < 2**31 and rounds):
        return sorted_groups([words[:, None]])
    multiplier = _MULTIPLIERS[-rounds]
    # A few values get a table in which they are unlikely to collide at all.
    roomy = min(8 * distinct**2, total // 4, 2**17)
    bits = max(8 * distinct, roomy, 2**11).bit_length()
    bits = min(bits, total.bit_length() + 1, 30)
    # Where values repeat often, a sample meets nearly all of them.
    enough = max(12 * distinct, 2**12)
    cpu = words.device
    seeds = (
        _scattered(total, enough, cpu) if 4 * enough < total else torch.arange(total, device=cpu)
    )
    codes = _codes(words.index_select(0, seeds), multiplier)
    slots = _slots(codes, bits).long()
    table = codes.new_empty(2**bits)
    numbers = torch.arange(len(seeds), dtype=codes.dtype, device=words.device)
    owners = (table.scatter_(0, slots, numbers).gather(0, slots) == numbers).nonzero()[:, 0]
    owners = owners[: 2**bits - 1]  # The last group number marks an empty slot.
    if arrange is not None and total > _BLOCK and len(owners) < 2**11:  # More always collide.
        owners = owners[arrange(seeds[owners])]
    # The slot is a code's top bits. It holds the code's other bits, and the group below those.
    slot_values = numbers[: len(owners)].add(codes[owners], alpha=2**bits)
    table.fill_(-1).scatter_(0, slots[owners], slot_values)

    inverse = on_huge_pages(words.new_empty(total, dtype=torch.int32 if narrow else torch.int64))
    missed = []
    for start in range(0, total, _BLOCK):
        codes, own = _codes(words[start : start + _BLOCK], multiplier), inverse[start:][:_BLOCK]
        out = own if own.dtype == codes.dtype else None
        # What is left is a group number exactly if all bits of the code match the owner's.
        groups = torch.index_select(table, 0, _slots(codes, bits), out=out)
        groups.sub_(codes, alpha=2**bits)
        low, high = groups.aminmax()
        if low.item() < 0 or high.item() >= len(owners):
            missed.append((groups.clamp(0, len(owners) - 1) ^ groups).nonzero()[:, 0].add_(start))
        own.copy_(groups)
    if not missed:
        return Groups(seeds[owners], inverse)
    rest = words.index_select(0, positions := torch.cat(missed))
    theirs = _group_words(
        rest, estimate_repeats([rest[:, None]]).distinct, None, narrow, rounds - 1
    )
    inverse.scatter_(0, positions, theirs.inverse.to(inverse.dtype) + len(owners))
    return Groups(torch.cat([seeds[owners], positions.index_select(0, theirs.members)]), inverse)


def _codes(words: Tensor, multiplier: int) -> Tensor:
    """A product that wraps around. With an odd multiplier, different words get different codes."""
    return words * multiplier if words.dtype == torch.int64 else words.int() * (multiplier % 2**31)


def _slots(codes: Tensor, bits: int) -> Tensor:
    return (codes >> (8 * codes.element_size() - bits)).bitwise_and_(2**bits - 1)


def _fingerprints(words: list[Tensor]) -> Tensor:
    """One integer for each row. Equal rows get equal ones, and others almost never do."""
    if _is_single_word(words):
        return words[0][:, 0]
    total, device = len(words[0]), words[0].device
    prints = torch.zeros(total, dtype=torch.int64, device=device)
    done = 0
    for part in words:
        columns = torch.arange(done + 1, (done := done + part.shape[1]) + 1, device=device)
        weights = _scrambled(columns, bits=63).bitwise_or_(1)
        # A product only carries differences upwards, so high bits that are in use are folded down.
        glance = part[:: max(total // 64, 1)]
        fold = part.dtype == torch.int64 and bool((glance != glance.int()).any())
        for rows in _row_blocks(part):
            block = part[rows]
            block = (block >> 32).bitwise_xor_(block) if fold else block.long()
            prints[rows] += block @ weights if block.is_cpu else (block * weights).sum(1)
    return prints


def _match(part: Tensor, members: Tensor, inverse: Tensor) -> bool:
    """Whether each row has the bits of its group's member."""
    blocks, part = _row_blocks(part), part.squeeze(1)  # 1-D gathers are much faster.
    values = part.index_select(0, members)
    return all(torch.equal(values.index_select(0, inverse[rows]), part[rows]) for rows in blocks)


def _scattered(total: int, count: int, device: torch.device) -> Tensor:
    """About `count` different positions, with no pattern that data is likely to share.

    They are a fixed permutation of a range, since `randperm` would cost as much as the whole input.
    """
    bits = (total - 1).bit_length()
    positions = _scrambled(
        torch.arange(min((count << bits) // total, 2**bits), device=device), bits
    )
    return positions[positions < total]


def _scrambled(numbers: Tensor, bits: int) -> Tensor:
    """A fixed permutation of the numbers of that many bits, in place. It needs no generator."""
    for multiplier in _MULTIPLIERS[:3]:
        numbers.mul_(multiplier).bitwise_and_(2**bits - 1)
        numbers ^= numbers >> (bits // 2)
    return numbers


def _row_blocks(part: Tensor) -> list[slice]:
    step = max((_BLOCK if part.is_cpu else 2**24) // max(part.shape[1], 1), 1)
    return [slice(start, start + step) for start in range(0, len(part), step) if part.shape[1]]


def _is_single_word(words: list[Tensor]) -> bool:
    return len(words) == 1 and words[0].shape[1] == 1
