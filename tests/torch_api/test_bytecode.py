"""This Python's bytecode tells a variable that is read from one that is only updated."""

from functx._torch.bytecode import names_read


def test_updates_are_no_reads():
    count, log, table, box = 0, [], {}, None

    def f(x):
        nonlocal count
        count += 1
        log.append(x)
        table[x] = 1
        table["calls"] += 1
        box.runs += 1

    assert not names_read(f.__code__) & {"count", "log", "table", "runs"}


def test_every_other_load_is_a_read_also_in_an_inner_function():
    count, log, table, box, inner = 0, [], {}, None, 1

    def f(x):
        nonlocal count
        return (count := count + 1), log[-1], table[x], box.runs, [inner for _ in x]

    assert names_read(f.__code__) >= {"count", "log", "table", "runs", "inner"}
