"""Merges rows that share a prefix, so that it is computed once.

A merged row is a prefix tree in depth-first order. A token attends to its ancestors, whose
"subtree_ends" lie after it, and its position is its depth. The results are those of separate rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtf_embed.config.schema import LAYER_SETTINGS, Config
from mtf_embed.data.offsets import count_common_prefix
from mtf_embed.data.rows import FeatureArrays
from mtf_embed.mesh.layout import Layout

MAX_TREE_TOKENS = 2048
# A tree's attention is dense, so it pays only if it removes this fraction of the tokens.
_MIN_SAVING = 0.1
# Attention grows with the square of a tree, so a new one starts where little is lost by it.
_UNSHARED_TOKENS, _SHARED_TOKENS, _TOKENS_PER_PREFIX_TOKEN = 128, 512, 8


class Tree(NamedTuple):
    row: FeatureArrays
    paths: dict[int, np.ndarray]  # For each merged row's index, the indices of its tokens.


def supports_trees(config: Config, layout: Layout) -> bool:
    """Blocks of `compressed_att` would span branches, and custom layers ignore the tree's mask."""
    names = {name for name, _ in config.list_layers("decoder")}
    return (
        names <= LAYER_SETTINGS.keys() - {"compressed_att"}
        and layout.get_shard_count("length") == 1
    )


def build_trees(rows: Sequence[FeatureArrays]) -> list[Tree]:
    """Trees that cover the `rows` that fit in one, or none if they would save too little."""
    keys = {
        index: (np.asarray(row.get("encoder_inputs", ())).tolist(), np.abs(row["targets"]).tolist())
        for index, row in enumerate(rows)
        if max(x.size for x in row.values()) <= MAX_TREE_TOKENS
    }
    groups: list[list[tuple[int, int]]] = []  # Each row's index, and how many tokens it shares.
    previous: tuple[list[int] | None, list[int]] = None, []
    size = saved_count = 0
    for index in sorted(keys, key=keys.__getitem__):
        source, ids = keys[index]
        common = count_common_prefix(previous[1], ids)
        limit = max(_SHARED_TOKENS, _TOKENS_PER_PREFIX_TOKEN * (common + len(source)))
        is_full = size >= (limit if common or source else _UNSHARED_TOKENS)
        if source != previous[0] or is_full or size + len(ids) - common > MAX_TREE_TOKENS:
            groups.append([])
            size = common = 0
        else:
            saved_count += common + len(source)
        groups[-1].append((index, common))
        size, previous = size + len(ids) - common, (source, ids)
    if saved_count <= _MIN_SAVING * sum(len(source) + len(ids) for source, ids in keys.values()):
        return []
    return [_merge_rows(rows, group) for group in groups]


def _merge_rows(rows: Sequence[FeatureArrays], group: list[tuple[int, int]]) -> Tree:
    names = "targets", "inputs", "positions", "segments"
    merged = {x: np.concatenate([rows[i][x][common:] for i, common in group]) for x in names}
    merged["subtree_ends"] = np.zeros_like(merged["targets"])
    paths, path, size = {}, np.zeros(0, np.int64), 0
    for index, common in group:
        targets = rows[index]["targets"]
        start, size = size, size + len(targets) - common
        path = paths[index] = np.concatenate([path[:common], np.arange(start, size)])
        merged["subtree_ends"][path] = size
        # One row's context may be another's scored text.
        merged["targets"][path] = np.maximum(merged["targets"][path], targets)
    return Tree(rows[group[0][0]] | merged, paths)
