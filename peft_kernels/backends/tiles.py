"""Tile sizes of the Triton kernels. Nothing is tuned at run time; `peft-kernels tune` may have stored better ones."""

from typing import NamedTuple

# From Triton 3.10 on, a multiplication and an addition are fused only when asked.
FP_FUSION = {"enable_fp_fusion": True}


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int
    depth: int = 0  # the step along the summed axis, for a kernel that is a plain matrix product

    @property
    def options(self) -> dict[str, int]:
        """For a launch."""
        return {"num_warps": self.warps, "num_stages": self.stages, **FP_FUSION}


_ANY = 1 << 62

# kernel -> architecture -> (largest width, tile) in rising order. The width is the head size or the rank;
# for projections that share a kernel, their ranks together, and for lora_down and low_rank_up_grad
# times the terms of a split float32 weight; for HyperGrid, the sequences' mean length.
# No tile has been timed: they are chosen by compiling, to fit shared memory and not to spill.
# "fp32" serves float32 on every architecture, where operands take twice the room.
_TABLE: dict[str, dict[str, list[tuple[int, Tile]]]] = {
    "attention_forward": {
        "sm_90": [(64, Tile(128, 64, 8, 3)), (128, Tile(128, 64, 8, 3)), (256, Tile(128, 32, 8, 2))],
        "other": [(64, Tile(128, 64, 8, 2)), (128, Tile(128, 32, 8, 2)), (256, Tile(64, 32, 4, 2))],
        "fp32": [(64, Tile(64, 32, 4, 2)), (128, Tile(32, 32, 4, 2)), (256, Tile(32, 16, 4, 2))],
    },
    "attention_query_grad": {
        "sm_90": [(64, Tile(128, 64, 8, 3)), (128, Tile(128, 64, 8, 3)), (256, Tile(64, 32, 4, 2))],
        "other": [(64, Tile(128, 32, 8, 2)), (128, Tile(128, 16, 8, 2)), (256, Tile(32, 32, 4, 1))],
        "sm_100": [(128, Tile(128, 32, 8, 2)), (256, Tile(32, 32, 4, 1))],
        "fp32": [(64, Tile(32, 32, 4, 2)), (128, Tile(32, 32, 4, 2)), (256, Tile(16, 16, 4, 1))],
    },
    "attention_key_grad": {
        "sm_90": [(64, Tile(32, 128, 8, 3)), (128, Tile(16, 128, 8, 3)), (256, Tile(32, 64, 8, 2))],
        "sm_100": [(64, Tile(32, 128, 8, 2)), (128, Tile(32, 64, 8, 1)), (256, Tile(16, 32, 4, 1))],
        "other": [(64, Tile(32, 128, 8, 2)), (128, Tile(16, 64, 8, 2)), (256, Tile(16, 32, 4, 1))],
        "fp32": [(64, Tile(32, 32, 4, 2)), (128, Tile(32, 32, 4, 2)), (256, Tile(16, 16, 4, 1))],
    },
    "attention_prefix_grad": {
        "sm_90": [(128, Tile(32, 64, 4, 3)), (256, Tile(32, 32, 4, 2))],
        "sm_100": [(64, Tile(32, 64, 8, 2)), (128, Tile(32, 32, 4, 2)), (256, Tile(16, 32, 4, 1))],
        "other": [(64, Tile(32, 64, 4, 2)), (128, Tile(32, 32, 4, 2)), (256, Tile(16, 32, 4, 1))],
        "fp32": [(64, Tile(32, 32, 4, 2)), (128, Tile(32, 32, 4, 2)), (256, Tile(16, 16, 4, 1))],
    },
    "attention_merge_grad": {"other": [(256, Tile(32, 0, 8, 2))], "fp32": [(256, Tile(16, 0, 8, 1))]},
    "attention_merge": {
        "other": [(128, Tile(64, 64, 4, 2)), (256, Tile(32, 32, 4, 1))],
        "fp32": [(256, Tile(32, 16, 4, 1))],
    },
    **{  # rows are tokens, and the depth is along the rank
        kernel: {"other": [(_ANY, Tile(32, 128, 4, 3, 32))], "fp32": [(_ANY, Tile(32, 64, 4, 2, 16))]}
        for kernel in ("gathered_shrink", "gathered_expand", "gathered_weight_grad")
    },
    "low_rank_forward": {
        "other": [(64, Tile(64, 64, 4, 3, 64))],
        "fp32": [(64, Tile(32, 64, 4, 2, 32))],
    },
    "low_rank_up_grad": {
        "gfx942": [
            (16, Tile(32, 256, 4, 3)),
            (48, Tile(64, 128, 4, 3)),
            (96, Tile(32, 128, 4, 3)),
            (192, Tile(32, 128, 4, 2)),
        ],
        "other": [
            (16, Tile(32, 256, 4, 3)),
            (48, Tile(64, 128, 4, 3)),
            (96, Tile(32, 128, 4, 3)),
            (192, Tile(32, 128, 8, 2)),
        ],
        "fp32": [(64, Tile(32, 64, 4, 2))],
    },
    "low_rank_down_grad": {
        "gfx942": [(16, Tile(32, 128, 4, 3)), (64, Tile(32, 128, 4, 2))],
        "other": [(16, Tile(32, 128, 4, 3)), (64, Tile(32, 128, 8, 2))],
        "fp32": [(64, Tile(32, 64, 4, 2))],
    },
    "low_rank_sum_parts": {"other": [(64, Tile(64, 64, 8, 1))], "fp32": [(64, Tile(64, 64, 4, 1))]},
    "lora_down": {
        "other": [
            (64, Tile(32, 0, 4, 4, 128)),
            (144, Tile(32, 0, 4, 3, 64)),
            (192, Tile(32, 0, 4, 3, 32)),
            (576, Tile(32, 0, 8, 3, 32)),
        ],
        "fp32": [(192, Tile(32, 0, 4, 2, 32))],
    },
    "lora_down_grad": {
        "gfx942": [
            (16, Tile(32, 256, 8, 3)),
            (48, Tile(32, 128, 4, 3)),
            (64, Tile(16, 128, 4, 3)),
            (192, Tile(16, 64, 8, 2)),
        ],
        **{
            name: [
                (16, Tile(32, 128, 8, 3)),
                (48, Tile(32, 64, 8, 3)),
                (64, Tile(16, 128, 8, 3)),
                (192, Tile(16, 64, 8, 2)),
            ]
            for name in ("sm_80", "sm_89")
        },
        "other": [
            (16, Tile(32, 256, 8, 3)),
            (48, Tile(32, 128, 8, 3)),
            (64, Tile(16, 128, 8, 3)),
            (192, Tile(16, 64, 8, 2)),
        ],
        "fp32": [(192, Tile(32, 64, 4, 2))],
    },
    "lora_up": {"other": [(1024, Tile(64, 128, 4, 2, 32))], "fp32": [(1024, Tile(64, 64, 4, 2, 16))]},
    "lora_input_grad": {
        "gfx942": [(192, Tile(64, 128, 4, 2, 32))],
        "sm_89": [(16, Tile(64, 128, 4, 2, 32)), (48, Tile(64, 64, 4, 2, 32)), (192, Tile(64, 64, 8, 2, 32))],
        "other": [(16, Tile(64, 128, 4, 2, 32)), (192, Tile(64, 64, 4, 2, 32))],
        "fp32": [(192, Tile(64, 64, 4, 2, 16))],
    },
    "lora_single_grad": {
        "sm_90": [(16, Tile(128, 128, 8, 3, 64)), (192, Tile(128, 64, 8, 4, 64))],
        "other": [(16, Tile(128, 128, 8, 3, 32)), (192, Tile(128, 64, 8, 3, 32))],
        "fp32": [(192, Tile(64, 64, 4, 2, 32))],
    },
    **{  # a tile's rows are tokens; the more of them, the less often each weight is gated
        kernel: {
            "sm_90": [(16, Tile(16, 64, 4, 4, 64)), (128, Tile(64, 128, 8, 4, 64)), (_ANY, Tile(256, 128, 8, 3, 64))],
            "other": [(16, Tile(16, 64, 4, 3, 64)), (128, Tile(64, 128, 8, 3, 32)), (_ANY, Tile(128, 128, 8, 3, 32))],
            "fp32": [(16, Tile(16, 64, 4, 2, 32)), (_ANY, Tile(64, 64, 4, 2, 32))],
        }
        for kernel in ("hypergrid_forward", "hypergrid_input_grad")
    },
    "hypergrid_weight_grad": {
        "sm_90": [(16, Tile(128, 64, 8, 1, 16)), (_ANY, Tile(128, 128, 8, 3, 64))],
        "other": [(16, Tile(128, 64, 8, 1, 16)), (_ANY, Tile(128, 64, 8, 3, 32))],
        "fp32": [(_ANY, Tile(64, 64, 4, 2, 16))],
    },
    **{
        kernel: {
            "sm_90": [(1024, Tile(128, 128, 8, 3, 64))],
            "other": [(1024, Tile(128, 128, 8, 3, 32))],
            "fp32": [(1024, Tile(64, 64, 4, 2, 32))],
        }
        for kernel in ("low_rank_down", "low_rank_up", "low_rank_hidden_grad", "lora_single")
    },
}
SHARED = (
    " over shared keys"  # ends a kernel's name. Its walk through the tree takes registers, so some tiles are smaller
)
_TABLE |= {
    kernel + SHARED: _TABLE[kernel] | {architecture: rows}
    for kernel, architecture, rows in (
        (
            "attention_forward",
            "sm_80",
            [(64, Tile(128, 64, 8, 2)), (128, Tile(128, 16, 8, 2)), (256, Tile(64, 32, 4, 2))],
        ),
        (
            "attention_query_grad",
            "sm_90",
            [(64, Tile(128, 64, 8, 3)), (128, Tile(128, 32, 8, 3)), (256, Tile(64, 32, 4, 2))],
        ),
        ("attention_key_grad", "gfx942", [(128, Tile(16, 64, 8, 2)), (256, Tile(16, 32, 4, 1))]),
    )
}


def preferred(kernel: str, architecture: str, width: int, element_size: int) -> Tile:
    table = _TABLE[kernel]
    for largest, tile in table["fp32"] if element_size == 4 else table.get(architecture, table["other"]):
        if width <= largest:
            return tile
    raise ValueError(f"{kernel} has no tile for a width of {width}")


def key(kernel: str, width: int, element_size: int) -> str:
    """Of the launches that one timing stands for."""
    return f"{kernel}, width up to {1 << (width - 1).bit_length()}, {element_size} bytes"


def smaller(tile: Tile) -> Tile | None:
    """The next tile to try on a GPU whose shared memory does not hold this one."""
    longest = max(tile.rows, tile.cols, tile.depth)
    if tile.stages > 2 or (tile.stages == 2 and longest <= 32):
        return tile._replace(stages=tile.stages - 1)
    if longest <= 16:
        return None
    if tile.depth == longest:
        return tile._replace(depth=longest // 2)
    return tile._replace(cols=longest // 2) if tile.cols == longest else tile._replace(rows=longest // 2)
