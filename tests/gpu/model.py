"""A randomly initialised Llama from transformers, run as a server runs one: a KV cache, mixed batches, CUDA graphs."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from engine import CONTEXT, SHAPES, SLOTS, STEP_TOKENS, Chunk

# A step is padded to the next of these row counts, each of which has its own graph.
SIZES = (*range(1, SLOTS + 1), 32, *range(64, STEP_TOKENS + 1, 64))

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], torch.Tensor]


def attend_plainly(qkv: torch.Tensor, cache: torch.Tensor, tiles: torch.Tensor, tile_tokens: int) -> torch.Tensor:
    """Attention for the CPU.

    `qkv` is (row, query then key then value heads, width), and `cache` is (row, key then value heads, width).
    A tile is up to `tile_tokens` tokens of one request: (first row, count, its slot's first cache row, position).
    """
    heads = qkv.shape[1] - cache.shape[1]
    out = torch.zeros_like(qkv[:, :heads])
    for row, count, cache_row, position in tiles[tiles[:, 1] > 0].tolist():
        query = qkv[None, row : row + count, :heads].transpose(1, 2)
        keys, values = cache[None, cache_row : cache_row + position + count].transpose(1, 2).chunk(2, dim=1)
        causal = torch.ones(count, position + count, dtype=torch.bool).tril(position)
        mixed = F.scaled_dot_product_attention(query, keys, values, causal, enable_gqa=True)
        out[row : row + count] = mixed[0].transpose(0, 1)
    return out.flatten(1)


def fuse(*linears: torch.nn.Linear) -> torch.Tensor:
    """Stacks weights for one matrix product, and leaves the originals as views so that no memory is doubled."""
    fused = torch.cat([linear.weight.data for linear in linears])
    for linear, view in zip(linears, torch.split(fused, [linear.out_features for linear in linears]), strict=True):
        linear.weight.data = view
    return fused


@dataclass
class Batch:
    """The inputs of a step of one size, in a single tensor: a graph reads fixed addresses, and one copy fills them."""

    rows: int
    device: str

    def __post_init__(self) -> None:
        self.tile_tokens = 4 if self.rows <= SLOTS else 32
        self.requests = min(self.rows, SLOTS)
        self.lengths = [self.rows] * 3 + [self.requests, 4 * (self.requests + self.rows // self.tile_tokens)]
        self.packed = torch.zeros(sum(self.lengths), dtype=torch.int64, device=self.device)
        self.tokens, self.positions, self.cache_rows, self.last_rows, self.tiles = torch.split(
            self.packed, self.lengths
        )
        self.fill([])

    def fill(self, chunks: list[Chunk]) -> None:
        fields: list[list[int]] = [[] for _ in self.lengths]
        tokens, positions, cache_rows, last_rows, tiles = fields
        for slot, position, new in chunks:
            for offset in range(0, len(new), self.tile_tokens):
                count = min(self.tile_tokens, len(new) - offset)
                tiles += (len(tokens) + offset, count, slot * CONTEXT, position + offset)
            tokens += new
            positions += range(position, position + len(new))
            cache_rows += range(slot * CONTEXT + position, slot * CONTEXT + position + len(new))
            last_rows.append(len(tokens) - 1)
        cache_rows += [SLOTS * CONTEXT] * (self.rows - len(tokens))  # padding goes to a row that nothing reads
        packed: list[int] = []
        for field, length in zip(fields, self.lengths, strict=True):
            packed += field + [0] * (length - len(field))
        self.packed.copy_(torch.tensor(packed))


class Model:
    def __init__(self, shape: str, device: str) -> None:
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        self.shape, self.device = shape, device
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32
        settings: dict[str, Any] = SHAPES[shape] | {"max_position_embeddings": CONTEXT}
        self.config = transformers.LlamaConfig(**settings)
        build: Any = transformers.AutoModelForCausalLM.from_config
        with torch.device(device):
            self.llama = build(self.config, dtype=self.dtype).eval()
            self.layers = self.llama.model.layers
            self.qkv = [fuse(x.self_attn.q_proj, x.self_attn.k_proj, x.self_attn.v_proj) for x in self.layers]
            self.gate_up = [fuse(x.mlp.gate_proj, x.mlp.up_proj) for x in self.layers]
            self.heads, self.kv_heads = settings["num_attention_heads"], settings["num_key_value_heads"]
            self.width = settings["hidden_size"] // self.heads
            cache_shape = (len(self.layers), SLOTS * CONTEXT + 1, 2 * self.kv_heads, self.width)
            self.cache = torch.zeros(cache_shape, dtype=self.dtype)
            cos, sin = self.llama.model.rotary_emb(self.cache, torch.arange(CONTEXT)[None])
            sin[..., : self.width // 2] *= -1  # with the sign here, rotating by halves is a roll
            self.cos, self.sin = cos[0, :, None], sin[0, :, None]

        self.batches = {rows: Batch(rows, device) for rows in SIZES}
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self.attend: Attend = attend_plainly
        if device == "cuda":
            import attention  # CPU builds of PyTorch come without Triton

            self.attend = attention.attend
            self._capture()

    def _capture(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        for rows in reversed(SIZES):
            self._forward(self.batches[rows])  # kernels cannot be compiled or chosen during a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                self.graphs[rows] = graph, self._forward(self.batches[rows])

    def _norm(self, hidden: torch.Tensor, norm: Any) -> torch.Tensor:
        return F.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)

    def _forward(self, batch: Batch) -> torch.Tensor:
        hidden = self.llama.model.embed_tokens(batch.tokens)
        cos, sin = self.cos[batch.positions], self.sin[batch.positions]
        for layer, to_qkv, gate_up, cache in zip(self.layers, self.qkv, self.gate_up, self.cache, strict=True):
            qkv = F.linear(self._norm(hidden, layer.input_layernorm), to_qkv).view(batch.rows, -1, self.width)
            rotated = qkv[:, : self.heads + self.kv_heads]
            torch.addcmul(rotated.roll(self.width // 2, -1) * sin, rotated, cos, out=rotated)
            cache.index_copy_(0, batch.cache_rows, qkv[:, self.heads :])
            mixed = self.attend(qkv, cache, batch.tiles.view(-1, 4), batch.tile_tokens)
            hidden.addmm_(mixed, layer.self_attn.o_proj.weight.T)
            gate, up = F.linear(self._norm(hidden, layer.post_attention_layernorm), gate_up).chunk(2, -1)
            hidden.addmm_(F.silu(gate) * up, layer.mlp.down_proj.weight.T)
        return F.linear(self._norm(hidden[batch.last_rows], self.llama.model.norm), self.llama.lm_head.weight)

    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """Runs one step, and returns the logits that follow each chunk. The next step may overwrite them."""
        batch = self.batches[SIZES[bisect.bisect_left(SIZES, sum(len(chunk.tokens) for chunk in chunks))]]
        batch.fill(chunks)
        if not self.graphs:
            return self._forward(batch)[: len(chunks)]
        graph, logits = self.graphs[batch.rows]
        graph.replay()
        return logits[: len(chunks)]

    def step(self, chunks: list[Chunk]) -> list[int]:
        return self.logits(chunks).argmax(-1).tolist()

    def logits_error(self) -> float:
        """The worst relative distance from transformers' own logits, over prefill, mixed and decode steps."""
        texts = {3: torch.randint(self.config.vocab_size, (1202,)), 0: torch.randint(self.config.vocab_size, (41,))}
        expected = {slot: self.llama(text[None].to(self.device)).logits[0] for slot, text in texts.items()}
        done, errors = dict.fromkeys(texts, 0), []
        for step in ({3: 1000}, {3: 199, 0: 30}, {3: 1, 0: 1}, {3: 1, 0: 9}, {3: 1}, {0: 1}):
            chunks = [Chunk(slot, done[slot], texts[slot][done[slot] :][:n].tolist()) for slot, n in step.items()]
            for (slot, count), logits in zip(step.items(), self.logits(chunks), strict=True):
                done[slot] += count
                wanted = expected[slot][done[slot] - 1].float()
                errors.append((logits - wanted).norm() / wanted.norm())
        return float(torch.stack(errors).max())

    def describe(self) -> dict[str, Any]:
        return {
            "shape": SHAPES[self.shape],
            "parameters": self.llama.num_parameters(),
            "dtype": str(self.dtype),
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
        }
