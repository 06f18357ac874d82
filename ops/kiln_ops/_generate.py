"""Text generation for Hugging Face's decoders, with nothing to compile."""

import collections
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ._decoder import KEPT_STEPS, Decoder
from ._generation_options import Options, read_options
from ._model_weights import read_weights
from ._operator import autocast_dtype, wrong_shape
from ._sampling import seed_tensor

if TYPE_CHECKING:
    from transformers import GenerationConfig
    from transformers.generation import GenerateDecoderOnlyOutput


class Streamer(Protocol):
    def put(self, value: Tensor) -> None: ...
    def end(self) -> None: ...


class _Step(NamedTuple):
    tokens: list[int]
    scores: Tensor | None
    logits: Tensor | None


class _Queued(NamedTuple):
    tokens: Tensor
    """On the host, once `done` has passed."""
    scores: Tensor | None
    logits: Tensor | None
    done: torch.cuda.Event | None


def _queue_step(decoder: Decoder, options: Options, copier: torch.cuda.Stream | None) -> _Queued:
    tokens = decoder.step()
    scores = decoder.sampler.kept_scores() if options.keep_scores else None
    logits = decoder.logits.to(torch.float32, copy=True) if options.keep_logits else None
    if copier is None:
        return _Queued(tokens, scores, logits, None)
    copier.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(copier):
        return _Queued(tokens.to("cpu", non_blocking=True), scores, logits, copier.record_event())


def _steps(decoder: Decoder, options: Options) -> Iterator[_Step]:
    """Each step once it has run, until every sequence has ended.

    A GPU has steps queued beyond the one that the host reads, so that it never runs dry, and the
    tokens leave on a stream of their own, so that no step waits for the copy.
    """
    on_gpu = decoder.device.type == "cuda"
    # Streams of this priority come from another pool than those on which steps are captured.
    copier = torch.cuda.Stream(priority=-1) if on_gpu else None
    most_queued = KEPT_STEPS if on_gpu else 1
    queued: collections.deque[_Queued] = collections.deque()
    running, ends = set(range(len(decoder.logits))), set(options.end_tokens)
    for number in range(options.new_tokens):
        while len(queued) < most_queued and number + len(queued) < options.new_tokens:
            queued.append(_queue_step(decoder, options, copier))
        step = queued.popleft()
        if step.done is not None:
            step.done.synchronize()
        tokens = step.tokens.tolist()
        if broken := [row for row in running if tokens[row] < 0]:
            raise RuntimeError(
                f"generate: at new token {number}, sequence {broken[0]} has nothing to sample "
                "from: its logits hold NaN or +inf, or are all -inf"
            )
        yield _Step(tokens, step.scores, step.logits)
        running = {row for row in running if tokens[row] not in ends}
        if not running:
            return


def _real_tokens(input_ids: Tensor, attention_mask: Tensor | None, options: Options) -> Tensor:
    """Which tokens are not padding. With no mask, it is inferred as transformers does it."""
    if attention_mask is not None:
        if attention_mask.shape != input_ids.shape:
            raise wrong_shape("generate", "attention_mask", attention_mask, input_ids.shape)
        real = attention_mask.cpu() != 0
    elif options.pad_token is None or options.pad_token in options.end_tokens:
        real = torch.ones_like(input_ids, dtype=torch.bool)
    else:
        real = input_ids != options.pad_token
    misplaced = ~real[:, -1] | (real[:, :-1] & ~real[:, 1:]).any(1)
    if misplaced.any():
        source = "attention_mask" if attention_mask is not None else "pad_token_id"
        raise ValueError(
            f"generate: according to {source}, prompt {misplaced.nonzero()[0].item()} is empty or "
            'has padding after its start. Tokenize with padding_side="left", and pass the mask.'
        )
    return real


def _prompts(input_ids: Tensor, real: Tensor, vocab: int) -> Tensor:
    unknown = input_ids[real & ((input_ids < 0) | (input_ids >= vocab))]
    if len(unknown):
        raise ValueError(
            f"generate: input_ids holds {unknown[0].item()}, but the model has {vocab} tokens"
        )
    return input_ids.where(real, -1)


def generate(
    model: nn.Module,
    input_ids: Tensor,
    generation_config: "GenerationConfig | None" = None,
    *,
    attention_mask: Tensor | None = None,
    streamer: Streamer | None = None,
    seed: int | None = None,
    **options: object,
) -> "Tensor | GenerateDecoderOnlyOutput":
    """What `model.generate` returns, for a Llama, Mistral, Qwen2 or Qwen3 model of transformers.

    `input_ids` is (batch, length), with any padding on the left. `options` are those of
    transformers' `GenerationConfig`. They come before `generation_config`, and that comes before
    the model's own. A `streamer` gets the prompts and then each step's tokens. Equal seeds give
    equal samples; with no `seed`, PyTorch's generator supplies one.

    An option, a module or a hook that is not implemented raises `NotImplementedError`.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper.
    weights = read_weights(model)
    embeddings, device = weights.embeddings, weights.embeddings.device
    if autocast_dtype(embeddings) not in (None, embeddings.dtype):
        raise NotImplementedError(
            f"generate does not autocast a {embeddings.dtype} model. Convert it with model.to."
        )
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        found = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"generate: input_ids must be a tensor of int64 or int32, not {found}")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise wrong_shape("generate", "input_ids", input_ids, "(batch, length), and not empty")
    chosen = read_options(model, generation_config, options, input_ids.shape[1])
    given = input_ids.to("cpu", torch.int64)
    prompts = _prompts(given, _real_tokens(given, attention_mask, chosen), len(embeddings))
    if chosen.copies > 1:
        given, prompts = (x.repeat_interleave(chosen.copies, dim=0) for x in (given, prompts))

    steps = []
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.no_grad(), on_device:
        noise = seed_tensor("generate", seed if chosen.sampling.temperature else 0, device)
        decoder = Decoder(weights, chosen, prompts, noise)
        if streamer is not None:
            streamer.put(given.clone())
        for step in _steps(decoder, chosen):
            steps.append(step)
            if streamer is not None:
                streamer.put(given.new_tensor(step.tokens))
    if streamer is not None:
        streamer.end()

    new_tokens = given.new_tensor([step.tokens for step in steps]).T
    sequences = torch.cat([given, new_tokens], dim=1).to(input_ids.device)
    if not chosen.as_record:
        return sequences
    from transformers.generation import GenerateDecoderOnlyOutput

    return GenerateDecoderOnlyOutput(
        sequences=sequences,
        scores=tuple(step.scores for step in steps) if chosen.keep_scores else None,
        logits=tuple(step.logits for step in steps) if chosen.keep_logits else None,
    )
