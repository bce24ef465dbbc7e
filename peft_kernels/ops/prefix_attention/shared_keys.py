"""Packed sequences that begin with keys of earlier ones, on the host: checking them, and flash attention over them.

They form a tree, and lie in its depth-first order. So the queries that see all of one node's keys from other sequences
are neighbours, and the nodes of one level are one varlen call without a mask. Those calls and the causal one over each
sequence's own keys are merged by their lse. In backward each gets the merged output and lse, and their results add up.
"""

import functools
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from peft_kernels.backends import tracing
from peft_kernels.ops import packing
from peft_kernels.ops.arguments import check_shape, check_tensor
from peft_kernels.ops.prefix_attention import varlen
from peft_kernels.ops.prefix_attention.call import Call, Upstream

LONG = 1024  # shared keys, from which on flash attention is the default
MOST_LEVELS = 2  # and up to which: each is another pass over all queries


class Level(NamedTuple):
    """The offsets of one varlen call. What lies between two nodes is a sequence without keys, or without queries."""

    queries: Tensor
    keys: Tensor
    longest: int


class Tree:
    """The host's copy of the keys' offsets and the shared lengths."""

    def __init__(self, offsets: list[int], shared: list[int], device: torch.device) -> None:
        self.offsets, self.shared, self.device = offsets, shared, device

    @functools.cached_property
    def nodes(self) -> list[list[tuple[int, int, int, int]]]:
        """By level: where each one's queries begin and end, and its keys."""
        offsets, shared, found = self.offsets, self.shared, defaultdict(list)
        waiting = [(0, len(shared), 0, 0)]  # some sequences, the keys that nodes above cover for them, and a level
        while waiting:
            first, end, covered, level = waiting.pop()
            if end - first < 2:
                continue
            if (common := min(shared[first + 1 : end])) > covered and offsets[end] > offsets[first + 1]:
                start = offsets[first] - shared[first]
                found[level].append((offsets[first + 1], offsets[end], start + covered, start + common))
                level += 1
            cuts = [first, *(n for n in range(first + 1, end) if shared[n] == common), end]
            waiting += [(*part, common, level) for part in itertools.pairwise(cuts)][::-1]
        return list(found.values())

    @functools.cached_property
    def levels(self) -> list[Level]:
        found, total = [], self.offsets[-1]
        for nodes in self.nodes:
            queries, keys = [0], [0]
            for first_query, last_query, first_key, last_key in (*nodes, (total,) * 4):
                queries += first_query, first_query, last_query
                keys += keys[-1], first_key, last_key
            with torch.inference_mode(False):
                offsets = torch.tensor([queries[:-1], keys[:-1]], dtype=torch.int32, device="cpu")
                there = offsets.to(self.device, non_blocking=True)
                found.append(Level(there[0], there[1], int(offsets.diff().max())))
        return found


_trees = WeakTensorKeyDictionary()  # shared lengths -> what they were read with, and their tree


def _state(shared: Tensor, offsets: Tensor) -> tuple[object, ...]:
    return id(offsets), packing.version(shared), packing.version(offsets)


def vouch_for(shared: Tensor, offsets: Tensor, tree: Tree) -> None:
    """For tensors that the host has made, and need not read back. The entry keeps the offsets, and so their id."""
    _trees[shared] = _state(shared, offsets), offsets, tree


def tree_of(shared: Tensor, offsets: Tensor) -> Tree:
    """Tensors on a GPU are read once until they change."""
    known = _trees.get(shared)
    if known is not None and known[0] == _state(shared, offsets) and not (shared.is_cpu and shared.is_inference()):
        return known[2]
    tree, most = Tree(offsets.tolist(), shared.tolist(), shared.device), 0
    for n, length in enumerate(tree.shared):
        if not 0 <= length <= most:
            raise ValueError(f"shared_lengths[{n}] is {length}, but the sequence before has {most} keys")
        most = length + tree.offsets[n + 1] - tree.offsets[n]
    vouch_for(shared, offsets, tree)
    return tree


def checked(shared: Tensor, offsets: Tensor) -> Tensor:
    """As dense int32."""
    check_tensor("shared_lengths", shared, offsets.device, (torch.int32, torch.int64))
    check_shape("shared_lengths", shared, "N", offsets.shape[0] - 1)
    if not torch.compiler.is_compiling() and packing.is_readable(shared):
        tree_of(shared, offsets)
    return shared.int().contiguous()


def _tree(call: Call) -> Tree:
    assert call.shared_lengths is not None and call.cu_seqlens_k is not None
    return tree_of(call.shared_lengths, call.cu_seqlens_k)


def suits_flash_attention(call: Call) -> bool:
    tree = _tree(call)
    return max(tree.shared) >= LONG and len(tree.nodes) <= MOST_LEVELS


def _passes(call: Call, longest: int) -> list[tuple[Call, int]]:
    tracing.give_up()  # they follow from the tensors' values
    own = call._replace(shared_lengths=None)
    levels = ((own._replace(cu_seqlens=q, cu_seqlens_k=k, causal=False), most) for q, k, most in _tree(call).levels)
    return [(own, longest), *levels]


def over_keys(call: Call, longest: int) -> tuple[Tensor, Tensor]:
    """As `vendor.over_keys`."""
    outs, sums = zip(*itertools.starmap(varlen.over_keys, _passes(call, longest)), strict=True)
    parts = torch.stack(sums).nan_to_num_(math.nan, -math.inf, -math.inf)  # a query without keys has +inf
    weights = parts.softmax(0)[..., None]
    out = outs[0] * weights[0]
    for part, weight in zip(outs[1:], weights[1:], strict=True):
        out.addcmul_(part, weight)
    return out.to(call.q.dtype), parts.logsumexp(0)


def grads_over_keys(call: Call, upstream: Upstream, longest: int) -> tuple[Tensor, ...]:
    grads, *others = (varlen.grads_over_keys(own, upstream, most) for own, most in _passes(call, longest))
    for other in others:
        torch._foreach_add_(grads, other)
    return grads
