"""An op's call as data: sizes and options, from which checks and benchmarks make the same random inputs."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from peft_kernels import ops
from peft_kernels.backends import choice
from peft_kernels.ops.lora_linear.call import TENSORS

Inputs = dict[str, Tensor]


class _Random:
    """Seeded draws that leave the user's random stream alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype, frozen: tuple[str, ...]) -> None:
        self.generator = torch.Generator(device).manual_seed(0)
        self.device, self.dtype, self.frozen = device, dtype, frozen

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(shape, generator=self.generator, device=self.device) * std).to(dtype or self.dtype)

    def leaves(self, **tensors: Tensor) -> Inputs:
        return {name: tensor.requires_grad_(name not in self.frozen) for name, tensor in tensors.items()}


def _offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Attention:
    op: ClassVar[str] = "prefix_attention"

    name: str
    batch: int = 2
    heads: int = 2
    queries: int = 70
    size: int = 32
    prefix: int = 5
    kv_heads: int | None = None  # as many as heads
    keys: int | None = None  # as many as queries
    own_prefixes: bool = False  # one for each sequence
    mask: str | None = None  # "right", "left", "holes", "random", "blocks", "additive" or "learned"
    bias: str | None = None  # the axes that it has, out of "bhqk"
    packed: tuple[int, ...] | None = None  # the sequences' lengths; batch, queries and keys follow from them
    packed_keys: tuple[int, ...] | None = None
    shared: tuple[int, ...] | None = None  # the keys that each packed sequence shares with the one before
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    scale: float | None = None
    dropout: float = 0.0
    gated: bool = True
    return_gate: bool = False
    route: str | None = None
    frozen: tuple[str, ...] = ()  # arguments that want no gradient

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """B, H, Hkv, Sq, Sk."""
        heads = (self.heads, self.kv_heads or self.heads)
        if self.packed is not None:
            return 1, *heads, sum(self.packed), sum(self.packed_keys or self.packed)
        return self.batch, *heads, self.queries, self.queries if self.keys is None else self.keys

    def _mask(self, random: _Random) -> Tensor:
        batch, heads, _, queries, keys = self.sizes
        key = torch.arange(keys, device=random.device)
        lengths = (keys * torch.linspace(1, 0.2, batch, device=random.device)).long().view(batch, 1, 1, 1)
        if self.mask == "right":
            return key < lengths
        if self.mask == "left":
            return key >= keys - lengths
        if self.mask == "holes":
            return random.normal(batch, 1, 1, keys) > -0.5
        if self.mask == "blocks":  # documents in one row: most tiles are hidden
            return torch.arange(queries, device=random.device)[:, None] * 3 // queries == key * 3 // keys
        visible = random.normal(batch, heads, queries, keys) > -0.5
        visible[:, :, queries // 2] = False  # a query that sees no real key
        if self.mask == "random":
            return visible
        return random.normal(*visible.shape).masked_fill(~visible, torch.finfo(random.dtype).min)

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = _Random(device, dtype, self.frozen)
        batch, heads, kv_heads, queries, keys = self.sizes
        prefixes = (len(self.packed) if self.packed else batch,) if self.own_prefixes else ()
        inputs = random.leaves(  # heads innermost, as a model's projections leave them
            q=random.normal(batch, queries, heads, self.size).transpose(1, 2),
            k=random.normal(batch, keys, kv_heads, self.size).transpose(1, 2),
            v=random.normal(batch, keys, kv_heads, self.size).transpose(1, 2),
            prefix_k=random.normal(*prefixes, kv_heads, self.prefix, self.size),
            prefix_v=random.normal(*prefixes, kv_heads, self.prefix, self.size),
        )
        if self.mask is not None:
            inputs["mask"] = self._mask(random).requires_grad_(self.mask == "learned")
        if self.bias is not None:
            axes = {"b": batch, "h": heads, "q": queries, "k": keys}
            inputs |= random.leaves(position_bias=random.normal(*(n if a in self.bias else 1 for a, n in axes.items())))
        for name, lengths in (("cu_seqlens", self.packed), ("cu_seqlens_k", self.packed_keys)):
            if lengths is not None:
                inputs[name] = _offsets(lengths, device)
        if self.shared is not None:
            inputs["shared_lengths"] = torch.tensor(self.shared, dtype=torch.int32, device=device)
        return inputs

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        names = ("causal", "window", "softcap", "scale", "dropout", "gated", "return_gate")
        arguments: dict[str, Any] = inputs | {name: getattr(self, name) for name in names}
        route = None if backend == "reference" else self.route  # a GPU's vendor route would refuse float64
        result = ops.prefix_attention(**arguments, route=route, backend=backend)
        return dict(zip(("out", "gate"), result, strict=True)) if self.return_gate else {"out": result}


@dataclass(frozen=True)
class LowRank:
    op: ClassVar[str] = "low_rank"

    name: str
    rows: int = 70
    width: int = 96
    rank: int = 16
    out: int | None = None  # as wide as the input
    activation: str | None = "relu"
    biases: bool = True
    residual: str | None = "own"  # "own", "x", "float32" or None
    scale: float | None = 2.0  # None: learned
    dropout: float = 0.0
    frozen: tuple[str, ...] = ()

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = _Random(device, dtype, self.frozen)
        out = self.out or self.width
        tensors = {
            "x": random.normal(self.rows, self.width),
            "down": random.normal(self.rank, self.width, std=self.width**-0.5),
            "up": random.normal(out, self.rank, std=self.rank**-0.5),
        }
        if self.biases:
            tensors |= {"down_bias": random.normal(self.rank, std=0.5), "up_bias": random.normal(out, std=0.5)}
        if self.residual in ("own", "float32"):
            tensors["residual"] = random.normal(self.rows, out).to(dtype if self.residual == "own" else torch.float32)
        if self.scale is None:
            tensors["scale"] = torch.tensor(1.5, device=device, dtype=dtype)
        return random.leaves(**tensors)

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        arguments: dict[str, Any] = {"scale": self.scale, "residual": inputs["x"] if self.residual == "x" else None}
        out = ops.low_rank(**arguments | inputs, activation=self.activation, dropout=self.dropout, backend=backend)
        return {"out": out}


@dataclass(frozen=True)
class Lora:
    """The tensors of a second and a third projection end in 1 and 2."""

    op: ClassVar[str] = "lora_linear"

    name: str
    rows: int = 70
    width: int = 96
    outs: tuple[int, ...] = (80,)
    ranks: tuple[int, ...] = (16,)
    dropouts: tuple[float, ...] = (0.0,)
    biases: bool = True
    scale: float = 2.0
    given_base: bool = False  # the first projection has no weight
    quantised: bool = False  # none has
    conv1d: bool = False  # weights are stored as [in, out]
    float32_update: bool = False
    route: str | None = "vendor"  # on the triton backend; the others have one route
    frozen: tuple[str, ...] = ()

    @property
    def endings(self) -> tuple[str, ...]:
        return ("", "1", "2")[: len(self.outs)]

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = _Random(device, dtype, self.frozen)
        tensors = {"x": random.normal(self.rows, self.width)}
        update = torch.float32 if self.float32_update else dtype
        for end, out, rank in zip(self.endings, self.outs, self.ranks, strict=True):
            if self.quantised or (self.given_base and not end):
                tensors[f"base{end}"] = random.normal(self.rows, out)
            else:
                weight = random.normal(out, self.width, std=self.width**-0.5)
                tensors[f"weight{end}"] = weight.T.contiguous().T if self.conv1d else weight
            if self.biases:
                tensors[f"bias{end}"] = random.normal(out, std=0.5)
            tensors[f"down{end}"] = random.normal(rank, self.width, std=self.width**-0.5, dtype=update)
            tensors[f"up{end}"] = random.normal(out, rank, std=rank**-0.5, dtype=update)
        return random.leaves(**tensors)

    def projections(self, inputs: Inputs) -> list[ops.Projection]:
        return [
            ops.Projection._make((*(inputs.get(name + end) for name in TENSORS), self.scale, dropout))
            for end, dropout in zip(self.endings, self.dropouts, strict=True)
        ]

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        route = self.route if choice.requested_backend(backend) == "triton" else "vendor"
        outs = ops.lora_linears(inputs["x"], self.projections(inputs), route=route, backend=backend)
        return {f"out{end}": out for end, out in zip(self.endings, outs, strict=True)}


@dataclass(frozen=True)
class Grid:
    op: ClassVar[str] = "hypergrid_linear"

    name: str
    batch: int = 3
    length: int = 37
    width: int = 96
    out: int = 80
    grid: tuple[int, int] = (5, 6)
    bias: bool = True
    packed: tuple[int, ...] | None = None  # the sequences' lengths; batch and length follow from them
    float32_gate: bool = False
    frozen: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(self.packed) if self.packed else self.batch * self.length

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = _Random(device, dtype, self.frozen)
        sequences = len(self.packed) if self.packed else self.batch
        inputs = random.leaves(
            x=random.normal(*(1, self.tokens) if self.packed else (self.batch, self.length), self.width),
            weight=random.normal(self.out, self.width, std=self.width**-0.5),
            gate=1 + random.normal(sequences, *self.grid, std=0.5, dtype=torch.float32 if self.float32_gate else dtype),
            **{"bias": random.normal(self.out, std=0.5)} if self.bias else {},
        )
        return inputs | ({"cu_seqlens": _offsets(self.packed, device)} if self.packed else {})

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        arguments: dict[str, Any] = {"bias": None}
        return {"out": ops.hypergrid_linear(**arguments | inputs, backend=backend)}


@dataclass(frozen=True)
class Activate:
    op: ClassVar[str] = "activate"

    name: str
    rows: int = 70
    width: int = 300
    activation: str | None = "silu"
    gated: bool = True
    dropout: float = 0.0
    frozen: tuple[str, ...] = ()

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = _Random(device, dtype, self.frozen)
        names = ("x", "up") if self.gated else ("x",)
        return random.leaves(**{name: random.normal(self.rows, self.width, std=2.0) for name in names})

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        x, up = inputs["x"], inputs.get("up")
        return {"out": ops.activate(x, self.activation, up=up, dropout=self.dropout, backend=backend)}


@dataclass(frozen=True)
class AddNorm:
    op: ClassVar[str] = "add_norm"

    name: str
    rows: int = 70
    width: int = 300
    rms: bool = False  # and then no bias
    residual: bool = True
    float32: tuple[str, ...] = ()  # arguments that stay so under a half-precision x
    dropout: float = 0.0
    frozen: tuple[str, ...] = ()

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random, matrix = _Random(device, dtype, self.frozen), (self.rows, self.width)
        shapes = {"x": matrix, "weight": matrix[1:], "bias": matrix[1:], "residual": matrix}
        absent = {"bias": self.rms, "residual": not self.residual}
        dtypes = {name: torch.float32 if name in self.float32 else dtype for name in shapes if not absent.get(name)}
        return random.leaves(**{name: 1 + random.normal(*shapes[name], dtype=own) for name, own in dtypes.items()})

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        arguments: dict[str, Any] = inputs
        return {"out": ops.add_norm(**arguments, dropout=self.dropout, rms=self.rms, backend=backend)}


@dataclass(frozen=True)
class Rope:
    op: ClassVar[str] = "rope"

    name: str
    batch: int = 2
    length: int = 37
    heads: int = 3
    kv_heads: int = 1
    size: int = 64
    norm: bool = False
    shift: float = 0.0
    own_positions: bool = False  # for each sequence
    table_dtype: torch.dtype | None = None  # of cos and sin; q's by default
    weight_dtype: torch.dtype | None = None
    frozen: tuple[str, ...] = ()

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = _Random(device, dtype, self.frozen)
        inputs = random.leaves(  # heads innermost, as a model's projections leave them
            q=random.normal(self.batch, self.length, self.heads, self.size).transpose(1, 2),
            k=random.normal(self.batch, self.length, self.kv_heads, self.size).transpose(1, 2),
        )
        angles = random.normal(self.batch if self.own_positions else 1, self.length, self.size, std=3.0)
        inputs |= {"cos": angles.cos().to(self.table_dtype or dtype), "sin": angles.sin().to(self.table_dtype or dtype)}
        names = ("q_weight", "k_weight") if self.norm else ()
        return inputs | {name: 1 + random.normal(self.size, std=0.5, dtype=self.weight_dtype) for name in names}

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        arguments: dict[str, Any] = inputs
        return dict(zip(("q", "k"), ops.rope(**arguments, shift=self.shift, backend=backend), strict=True))


@dataclass(frozen=True)
class Loss:
    op: ClassVar[str] = "linear_cross_entropy"

    name: str
    rows: int = 70
    width: int = 40
    classes: int = 300
    bias: bool = True
    smoothing: float = 0.0
    softcap: float | None = None
    frozen: tuple[str, ...] = ()

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random = _Random(device, dtype, self.frozen)
        inputs = random.leaves(
            x=random.normal(self.rows, self.width),
            weight=random.normal(self.classes, self.width, std=3 * self.width**-0.5),
            **{"bias": random.normal(self.classes)} if self.bias else {},
        )
        labels = torch.linspace(0, self.classes - 1, self.rows, device=device).long()
        labels[1::5] = -100
        return inputs | {"labels": labels}

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        arguments: dict[str, Any] = {"bias": None, "label_smoothing": self.smoothing, "softcap": self.softcap, **inputs}
        return {"out": ops.linear_cross_entropy(**arguments, backend=backend)}


@dataclass(frozen=True)
class Gathered:
    """Adapter i has tensors that end in i. The even ones are LoRAs, and the odd ones bottlenecks."""

    op: ClassVar[str] = "gathered_low_rank"

    name: str
    ids: tuple[int, ...] = (1, 0, -1, 3, 1, 2)
    length: int = 37
    width: int = 96
    out: int = 80
    ranks: tuple[int, ...] = (8, 20, 0, 3)  # 0: that adapter has nothing here
    residual: str | None = "own"  # "own", "float32" or None
    dropout: float = 0.0
    frozen: tuple[str, ...] = ()

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        random, rows = _Random(device, dtype, self.frozen), (len(self.ids), self.length)
        tensors = {"x": random.normal(*rows, self.width)}
        if self.residual is not None:
            tensors["residual"] = random.normal(
                *rows, self.out, dtype=dtype if self.residual == "own" else torch.float32
            )
        for i, rank in ((i, rank) for i, rank in enumerate(self.ranks) if rank):
            tensors[f"down{i}"] = random.normal(rank, self.width, std=self.width**-0.5)
            tensors[f"up{i}"] = random.normal(self.out, rank, std=rank**-0.5)
            if i % 2:
                tensors |= {f"down_bias{i}": random.normal(rank, std=0.5), f"up_bias{i}": random.normal(self.out)}
        return random.leaves(**tensors) | {"ids": torch.tensor(self.ids, dtype=torch.int32, device=device)}

    def update(self, inputs: Inputs, i: int) -> ops.Update | None:
        if not self.ranks[i]:
            return None
        down, up = inputs[f"down{i}"], inputs[f"up{i}"]
        if i % 2 == 0:
            return ops.Update(down, up, 2.0, input_dropout=self.dropout)
        biases = inputs[f"down_bias{i}"], inputs[f"up_bias{i}"]
        return ops.Update(down, up, 0.5, ("gelu", "silu", "relu")[i // 2 % 3], *biases, dropout=2 * self.dropout)

    def run(self, inputs: Inputs, backend: str | None) -> dict[str, Tensor]:
        bank = ops.Bank([self.update(inputs, i) for i in range(len(self.ranks))], inputs["x"].dtype)
        x, residual = inputs["x"], inputs.get("residual")
        return {"out": ops.gathered_low_rank(x, bank, inputs["ids"], residual=residual, backend=backend)}


Problem = Gathered | Attention | LowRank | Lora | Grid | Activate | AddNorm | Rope | Loss
