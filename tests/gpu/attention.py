"""Causal attention over the KV cache, in Triton.

Lengths are read on the device, so one CUDA graph serves any context and reads no more of the cache than is in use.
"""

import math

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, kv_head, split = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, count = tl.load(tile).to(tl.int32), tl.load(tile + 1).to(tl.int32)
    cache_row, position = tl.load(tile + 2).to(tl.int32), tl.load(tile + 3).to(tl.int32)
    if count == 0:
        return

    # The query heads that share a KV head go in one tile, so the cache is read once for all of them.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    lane, column = tl.arange(0, TILE * GROUP), tl.arange(0, WIDTH)[None, :]
    token, head = lane // GROUP, kv_head * GROUP + lane % GROUP
    live = token < count
    query_at = (first_row + token) * (HEADS + 2 * KV_HEADS) + head
    query = tl.load(qkv + query_at[:, None] * WIDTH + column, mask=live[:, None], other=0.0)

    peak = tl.full([TILE * GROUP], -1e30, tl.float32)
    total = tl.zeros([TILE * GROUP], tl.float32)
    mixed = tl.zeros([TILE * GROUP, WIDTH], tl.float32)
    length = position + count
    span = tl.cdiv(length, SPLITS * BLOCK) * BLOCK
    for start in range(split * span, tl.minimum(length, (split + 1) * span), BLOCK):
        seen = start + tl.arange(0, BLOCK)
        keys_at = cache + ((cache_row + seen) * 2 * KV_HEADS + kv_head)[:, None] * WIDTH + column
        keys = tl.load(keys_at, mask=seen[:, None] < length, other=0.0)
        values = tl.load(keys_at + KV_HEADS * WIDTH, mask=seen[:, None] < length, other=0.0)
        scores = tl.dot(query, tl.trans(keys)) * SCALE
        scores = tl.where(seen[None, :] <= position + token[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values)
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split past the end of a short context saw nothing
    part = ((first_row + token) * HEADS + head) * SPLITS + split
    tl.store(parts + part[:, None] * WIDTH + column, mixed / total[:, None], mask=live[:, None])
    tl.store(log_weights + part, peak + tl.log2(total), mask=live)


@triton.jit  # type: ignore[untyped-decorator]
def _merge(parts: tl.tensor, log_weights: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SPLITS: tl.constexpr) -> None:
    part, column = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    logs = tl.load(log_weights + part)
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.sum(tl.load(parts + part[:, None] * WIDTH + column[None, :]) * weights[:, None], 0)
    tl.store(out + tl.program_id(0) * WIDTH + column, mixed / tl.sum(weights, 0))


def attend(qkv: torch.Tensor, cache: torch.Tensor, tiles: torch.Tensor, tile_tokens: int) -> torch.Tensor:
    """Takes the same arguments as `model.attend_plainly`."""
    rows, width, kv_heads = qkv.shape[0], qkv.shape[2], cache.shape[1] // 2
    heads = qkv.shape[1] - 2 * kv_heads
    # A decode step has too few tiles to fill the GPU, so each context is split and the parts are merged.
    splits, warps = (16, 4) if tile_tokens < 16 else (1, 8)
    parts = qkv.new_empty(rows, heads, splits, width)
    log_weights = qkv.new_empty(rows, heads, splits, dtype=torch.float32)
    constants = (math.log2(math.e) / math.sqrt(width), heads, kv_heads, width, tile_tokens, splits, 64)
    grid = (len(tiles), kv_heads, splits)
    _attend[grid](qkv, cache, tiles, parts, log_weights, *constants, num_warps=warps, num_stages=2)
    if splits == 1:
        return parts.view(rows, -1)
    out = qkv.new_empty(rows, heads * width)
    _merge[(rows * heads,)](parts, log_weights, out, width, splits)
    return out
