"""Seeded random programs, with shared weights, views, writes in place and broadcasting.

A program is the source of `f(p, x, ids)` for one sample, where `p` is a dict of weights, `x` is
`[T, D]` and `ids` is `[T]`. It grows by a line at a time, and keeps a line only if plain autograd
can still run and differentiate the whole.
"""

import itertools
import math
import random
import re
import warnings
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import functx
from tests.default_device import drawn

IDS = 4  # Ids are below this.

# In a line, `{a}` is a recent value, `{b}` any value, and `{own}` a result that depends on the
# sample, so that `vmap` lets it be written to. `{w[o,d]}` is a weight of that shape, where `d` and
# `r` are the last and first extents of `{a}`, `V` is `IDS`, and `o` and `k` are free.
LINES = {
    "layer": [
        "F.linear({a}, {w[o,d]})",
        "F.linear({a}, {w[o,d]}, {w[o]})",
        "F.linear({a}, {w[d,d]}, {w[d]})",
        "{a} @ {w[d,o]}",
        "{a} @ {w[d]}",
        "{w[o,r]} @ {a}",
        "{a} @ {w[k,d]}.T @ {w[k,o]}",
        "torch.einsum('...i,oi->...o', {a}, {w[o,d]})",
        "torch.addmm({w[o]}, {a}, {w[d,o]}, beta=0.5, alpha=2)",
        "F.embedding(ids, {w[V,d]})",
        "F.embedding(ids, {w[V,d]}, padding_idx=1) + {a}",
        "F.linear({a}, {w[V,d]})",
        "{w[V,d]}[ids] * {a}",
        "F.conv1d({a}, {w[o,r,2]}, {w[o]}, padding=1)",
        "F.conv1d({a}, {w[r,1,2]}, stride=2, padding=1, groups={r})",
        "F.conv_transpose1d({a}, {w[r,o,2]})",
        "F.layer_norm({a}, [{d}], {w[d]}, {w[d]}, eps=0.1)",
    ],
    "view": [
        "{a}.mT",
        "{a}.flatten()",
        "{a}.reshape({d}, -1)",
        "{a}[..., 1:]",
        "{a}[::2]",
        "{a}[-1]",
        "{a}[None]",
        "{a}.unsqueeze(-2).expand(*{a}.shape[:-1], 2, {d})",
        "{a}.chunk(2, -1)[0]",
        "{a}.diagonal(0, -2, -1)",
    ],
    "write": [
        "{own}.mul_({b})",
        "{own}.add_({b}, alpha=0.5)",
        "{own}.add_({w[1]})",
        "{own}.relu_()",
        "{own}.mul_(-1.5)",
        "{own}[..., 0].zero_()",
        "{own}[-1].copy_({b}.sum())",
        "{own}[..., :1].sub_({own}[..., -1:].sin())",
        "{own}.masked_fill_({b} > 0.3, 0.5)",
    ],
    "broadcast": [
        "{a} * {b}",
        "{a} - {b}",
        "{a} * {w[d]}",
        "{a} + {w[r,1]}",
        "{a} * {w[1]} + {w[1]}",
        "{a}[..., None] * {b}",
        "{a} / (1 + {b} ** 2)",
        "torch.where({b} > 0.3, {a}, {b}.cos())",
        "{a} @ {b}.mT",
        "{a} * {b}.detach()",
    ],
    "other": [
        "{a}.tanh()",
        "{a}.relu()",
        "F.gelu({a})",
        "{a}.softmax(-1)",
        "{a}.cumsum(0)",
        "{a}.mean(0)",
        "{a}.sum(-1, keepdim=True)",
        "{a}.flip(0).roll(1, -1)",
        "{a}[ids % {r}]",
        "{a}[[0, -1, 0]]",
        "torch.zeros({r}, {d}).to({a}).index_add(0, ids % {r}, {a}[ids % {r}])",
        "torch.cat([{a}, {b}], -1)",
    ],
    "functx": [
        "dedup(lambda v: (v * {w[1]}).sin())({a})",
        "dedup(lambda u, v: u * v.tanh())(x, {b})",
        "dedup(lambda i: {w[V,d]}[i].cos())(ids)",
        "checkpoint(lambda v: F.linear(v, {w[o,d]}).tanh())({a})",
    ],
    # What only `functx.vmap` and the per-sample transforms batch. A side not taken gives NaN.
    "python": [
        "({b}.sum() - 0.2).log() * {a} if {b}.sum() > 0.31 else {a} * {w[d]}",
        "(0.4 - {a}.mean()).sqrt() * {a} if {a}.mean() < 0.29 else {a}.cos()",
        "{a} @ {w[d,d]} if ids[0] % 2 else {a}.sin()",
        "shrunk({a}, {w[1]})",
        "sum({a}.cos() ** k for k in range(1, ids[-1] + 2))",
        "{a}[ids[0] % {r}]",
        "{a}[..., ids[-1] % {d} - {d}]",
        "{w[V,d]}[ids[0]] * {a}",
        "{w[V,d]}[ids[0] % 3 : ids[0] % 3 + 2]",
        "{a}[ids[-1] % {r} :].sum(0) + {a}",
        "{a} * {b}[{b} > 0.11].log().sum()",
        "filled({a}, ids[0] % {r})",
        "tensor([{a}.sum().sin(), {b}.mean(), 0.5])",
        "vmap(lambda v: (v.sum() - 0.1).sqrt() * v if v.sum() > 0.21 else v * {w[1]}[0])({a})",
        "vmap(lambda i: {w[V,d]}[i] * {a}.sum())(ids)",
    ],
}
KINDS = {"layer": 6, "view": 3, "write": 3, "broadcast": 3, "other": 3, "functx": 1}
HEADS = ["{a}", "{a}.sin()", "F.linear({a}, {w[3,d]}, {w[3]})", "{a} @ {w[d,3]}"]


@dataclass
class Program:
    """`f` uses functx's own `dedup` and `checkpoint`, and `plain` uses nothing of functx."""

    source: str
    params: dict
    x: torch.Tensor  # [B, T, D]
    ids: torch.Tensor  # [B, T]

    @property
    def f(self):
        return self._compiled(functx.dedup, functx.checkpoint, functx.vmap, torch.tensor)

    @property
    def plain(self):
        return self._compiled(lambda f: f, lambda f: f, _loop, _stack)

    def without(self, *parts):
        """The same program with these parts of its text taken out."""
        return replace(self, source=re.sub("|".join(map(re.escape, parts)), "", self.source))

    def _compiled(self, dedup, checkpoint, vmap, tensor):
        names = {"torch": torch, "F": F, "dedup": dedup, "checkpoint": checkpoint}
        names |= {"vmap": vmap, "tensor": tensor, "shrunk": _shrunk, "filled": _filled}
        exec(self.source, names)
        return names["f"]


def _loop(f):
    return lambda xs: torch.stack([f(x) for x in xs])


def _stack(items):
    return torch.stack([torch.as_tensor(x, dtype=torch.float64) for x in items])


def _shrunk(a, w):
    while a.abs().max() > 0.37:
        a = a * w.cos() * 0.6
    return a


def _filled(a, i):
    out = torch.ones(2, *a.shape, dtype=a.dtype)
    out[0] = a
    out[1, i] += a[-1].sin()
    return out.sum(0)


def random_program(seed, python=False):
    """The program of this seed, with its weights and a batch in which values and samples repeat.

    With `python`, it also branches, loops and indexes by its sample's values.
    """
    return _Writer(seed, python).program()


class _Writer:
    def __init__(self, seed, python):
        self.kinds = KINDS | {"python": 14} if python else KINDS
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        length, width = self.random.randint(1, 3), self.random.randint(2, 3)
        samples = [0, 1, 0, 2][: self.random.randint(3, 4)]
        samples = [0, 1, 2, 1, 0, 2, 0] if python else samples
        picks = drawn(torch.randint, 5, (3, length, width), generator=self.generator)
        self.x = self.randn(5)[picks][samples]
        self.ids = drawn(torch.randint, IDS, (3, length), generator=self.generator)[samples]
        self.params, self.lines, self.values = {}, [], {"x": self.x[0]}
        self.from_sample = {"x"}

    def program(self):
        self.add(LINES["layer"])
        kinds = self.kinds
        for kind in self.random.choices(list(kinds), kinds.values(), k=self.random.randint(2, 9)):
            self.add(LINES[kind])
        # Every value that nothing has read reaches the output, except in one program out of five.
        text, last = "\n".join(self.lines), list(self.values)[-1]
        unread = [name for name in self.values if len(re.findall(rf"\b{name}\b", text)) == 1]
        rest = [f" + {name}.sin().mean()" for name in unread if name not in ("x", last)]
        rest = rest if self.random.random() < 0.8 else []
        rows = "[-2:]" if self.random.random() < 0.3 else "[-1]"
        self.add([f"({last}.reshape(-1, {{d}}){rows}[..., :3]{''.join(rest)})"], a=last)
        self.add(HEADS, a=list(self.values)[-1])
        return self.assembled(self.lines, self.params, list(self.values)[-1])

    def add(self, templates, a=None):
        """Try lines until one runs. A kind that cannot go on here is left out."""
        for _ in range(20):
            params, name = dict(self.params), f"v{len(self.lines)}"
            template = self.random.choice(templates)
            line = self.filled(template, params, a)
            lines = [*self.lines, f"{name} = {line}"]
            values = line and self.run(lines, params, [*self.values, name])
            if values:
                self.lines, self.params, self.values = lines, params, values
                sources = set(re.findall(r"\w+", line.replace(".detach", "")))
                if sources & self.from_sample:
                    self.from_sample.add(name)
                return

    def filled(self, template, params, a):
        names = list(self.values)
        a = a or self.random.choice(names[-2:] + names[-1:])
        shape = self.values[a].shape
        storage = self.values["x"].untyped_storage().data_ptr()
        own = [
            name
            for name in sorted(self.from_sample)
            if self.values[name].untyped_storage().data_ptr() != storage
        ]
        if "{own}" in template and not own:
            return None
        sizes = {"d": shape[-1], "r": shape[0], "V": IDS}
        sizes |= {"o": self.random.randint(1, 4), "k": self.random.randint(1, 3)}

        def weight(match):
            return self.weight([sizes.get(n) or int(n) for n in match[1].split(",")], params)

        template = re.sub(r"\{w\[(.*?)\]\}", weight, template)
        own = own and self.random.choice(own[-3:])
        return template.format(a=a, b=self.random.choice(names), own=own, **sizes)

    def weight(self, shape, params):
        """A new weight, or one that is shared: as it is, transposed, reshaped, cut or computed."""
        shared = []
        for name, w in params.items():
            if list(w.shape) == shape:
                shared += [f"p['{name}']"] * 3 + [f"p['{name}'].sin()"]
            elif w.ndim == 2 and list(w.T.shape) == shape:
                shared += [f"p['{name}'].T"] * 3
            elif w.numel() == math.prod(shape):
                shared.append(f"p['{name}'].view{tuple(shape)}")
            elif list(w.shape[1:]) == shape:
                shared.append(f"p['{name}'][-1]")
            elif w.ndim == len(shape) and len(w) > shape[0] and list(w.shape[1:]) == shape[1:]:
                shared.append(f"p['{name}'][:{shape[0]}]")
        if shared and self.random.random() < 0.5:
            return self.random.choice(shared)
        name = f"w{len(params)}"
        kind = self.random.choice(["plain"] * 6 + ["zero", "transposed", "scaled"])
        params[name] = self.randn(*shape[:: -1 if kind == "transposed" else 1]) * (kind != "zero")
        reversal = tuple(reversed(range(len(shape))))
        return {
            "transposed": f"p['{name}'].permute{reversal}",
            "scaled": f"(0.5 * p['{name}'])",
        }.get(kind, f"p['{name}']")

    def run(self, lines, params, names):
        """Each value for the first sample, or None if the lines do not make a program."""
        program = self.assembled(lines, params, ", ".join(names))
        tracked = {name: w.clone().requires_grad_() for name, w in params.items()}
        try:
            with warnings.catch_warnings(action="error"):
                # Hessians are taken without `detach`, and autograd then saves more values.
                both = program.without(".detach()").plain, program.plain
                for at, f in itertools.product([2, 1, 0] if "python" in self.kinds else [0], both):
                    values = f(tracked, self.x[at].clone().requires_grad_(), self.ids[at])
                    sum(value.sum() for value in values).backward()
        except (RuntimeError, IndexError, ValueError, UserWarning):
            return None
        sized = 1 <= values[-1].ndim <= 3 and 0 < values[-1].numel() <= 36
        return dict(zip(names, values, strict=True)) if sized else None

    def assembled(self, lines, params, result):
        body = "".join(f"    {line}\n" for line in itertools.chain(lines, [f"return {result}"]))
        return Program(f"def f(p, x, ids):\n{body}", params, self.x, self.ids)

    def randn(self, *shape):
        return 0.7 * drawn(torch.randn, shape, dtype=torch.float64, generator=self.generator)
