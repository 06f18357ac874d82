"""The state of one generation on the device, and the steps that advance it."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ._decode_linear import linear_launches
from ._generation_options import Options
from ._launches import Launch, Replay, run
from ._layers import Placement, fused_launches, run_layers
from ._model_weights import Weights
from ._operator import KERNELS, allocator
from ._paged import Cache, Sequences
from ._sampling import Sampler

_advance_kernel = KERNELS["advance_sequences"]
_PAGE_BITS = 6
_PAGE_SIZE = 1 << _PAGE_BITS
# The cache starts with room for so many new tokens, and the room doubles when they are used up.
_FIRST_ROOM = 1024
# The tokens of so many steps stay on the device.
KEPT_STEPS = 3


class Decoder:
    """Each `step` queues the work for one more token of each sequence, and waits for nothing.

    `prompts` is (batch, length) on the host, with -1 as the padding on the left.
    """

    def __init__(self, weights: Weights, options: Options, prompts: Tensor, seed: Tensor) -> None:
        self._weights, self._options, self._prompts = weights, options, prompts
        self._prompt_lengths = (prompts >= 0).sum(1)
        embeddings = weights.embeddings
        batch, (vocab, width) = len(prompts), embeddings.shape
        self.device = embeddings.device
        self._hidden = embeddings.new_empty(batch, width)
        self.logits = embeddings.new_empty(batch, vocab)
        self.sampler = Sampler(self.logits, options.sampling, seed)
        if options.sampling.repetition_penalty != 1:
            self.sampler.mark_seen(prompts.to(self.device))
        self._ends = embeddings.new_zeros(vocab, dtype=torch.int8)
        self._ends[[token for token in options.end_tokens if 0 <= token < vocab]] = 1
        self._finished = embeddings.new_zeros(batch, dtype=torch.int8)
        self._lengths = self._prompt_lengths.to(self.device, torch.int32)
        self._positions = embeddings.new_empty(batch, dtype=torch.int64)
        self._slots = torch.empty_like(self._positions)
        self._turns = embeddings.new_empty(batch, 2 * weights.head_dim, dtype=torch.float32)
        self._recent = self._positions.new_empty(KEPT_STEPS, batch)
        self._steps = self._room = 0
        self._pages: list[list[int]] = [[] for _ in range(batch)]
        self._caches: list[Cache] = []
        self._replay: Replay | None = None

    def step(self) -> Tensor:
        """Returns where the step's tokens will be, until KEPT_STEPS more steps are queued."""
        if self._steps == self._room:
            self._grow()
        if not self._steps:
            self._prefill()
        else:
            if self._replay is None:
                self._replay = Replay(self._step_launches(), self.device)
            self._replay.run()
        self._steps += 1
        return self._recent[(self._steps - 1) % KEPT_STEPS]

    def _grow(self) -> None:
        """Add pages to each sequence. The step then has to be prepared again."""
        self._room = min(max(2 * self._room, _FIRST_ROOM), self._options.new_tokens)
        self._replay = None
        old_count = count = sum(map(len, self._pages))
        for pages, length in zip(self._pages, self._prompt_lengths.tolist(), strict=True):
            added = (length + self._room + _PAGE_SIZE - 1) // _PAGE_SIZE - len(pages)
            pages += range(count, count + added)
            count += added
        width = max(map(len, self._pages))
        table = [pages + [-1] * (width - len(pages)) for pages in self._pages]
        self._table = torch.tensor(table, dtype=torch.int32, device=self.device)
        # One head's keys lie together in a page, which is the order in which attention reads.
        heads, dim = self._weights.key_heads, self._weights.head_dim
        shape = count, _PAGE_SIZE, heads, dim
        strides = heads * _PAGE_SIZE * dim, dim, _PAGE_SIZE * dim, 1
        allocate = functools.partial(allocator(self._hidden), shape, strides, self._hidden.dtype)
        for index in range(len(self._weights.layers)):
            cache = Cache(allocate(), allocate())
            if old_count:
                cache.keys[:old_count], cache.values[:old_count] = self._caches[index]
                self._caches[index] = cache
            else:
                self._caches.append(cache)

    def _prefill(self) -> None:
        """Run the prompts, packed without their padding and a chunk at a time."""
        lengths, width = self._prompt_lengths, self._prompts.shape[1]
        positions = torch.arange(-width, 0, device="cpu") + lengths[:, None]
        # A sequence's first pages follow each other.
        slots = positions + lengths.new_tensor([[pages[0] * _PAGE_SIZE] for pages in self._pages])
        packed = torch.stack([self._prompts, positions, slots])[:, positions >= 0]
        tokens, positions, slots = packed.contiguous().to(self.device)
        starts = list(itertools.accumulate(lengths.tolist(), initial=0))
        for first in range(0, len(tokens), self._options.prefill_tokens):
            last = min(first + self._options.prefill_tokens, len(tokens))
            query_starts = [min(max(start, first), last) - first for start in starts]
            cached = [max(min(end, last) - start, 0) for start, end in itertools.pairwise(starts)]
            counts = torch.tensor(cached + query_starts, dtype=torch.int32, device=self.device)
            sequences = Sequences(self._table, counts[: len(cached)], counts[len(cached) :])
            placement = Placement(sequences, positions[first:last], slots[first:last])
            hidden = F.embedding(tokens[first:last], self._weights.embeddings)
            run_layers(self._weights, self._caches, placement, hidden)
            for row, end in enumerate(starts[1:]):
                if first < end <= last:
                    self._hidden[row] = hidden[end - first - 1]
        run(self._choosing_launches())

    def _step_launches(self) -> list[Launch]:
        sequences = Sequences(self._table, self._lengths)
        placement = Placement(sequences, self._positions, self._slots, self._turns)
        layers = fused_launches(self._weights, self._caches, placement, self._hidden)
        return [*layers, *self._choosing_launches()]

    def _choosing_launches(self) -> list[Launch]:
        """From the last layer's output to the first layer's next input."""
        weights, sampler, options = self._weights, self.sampler, self._options
        vocab, width = weights.embeddings.shape
        advance = (
            weights.embeddings, self._hidden, sampler.tokens, self._recent, sampler.steps,
            self._finished, self._ends, sampler.seen, self._table, self._lengths, self._positions,
            self._slots, weights.inv_freq, self._turns, len(self._hidden), width, vocab,
            sampler.seen.shape[1], self._table.shape[1], _PAGE_BITS, options.pad_token or 0,
            KEPT_STEPS, weights.head_dim // 2, weights.rope_scale,
        )  # fmt: skip
        return [
            *linear_launches(
                self._hidden, [weights.head], self.logits, weights.final_norm, settled=True
            ),
            *sampler.launches(self._ends, min(options.least_new_tokens, 2**31 - 1)),
            Launch(_advance_kernel, advance),
        ]
