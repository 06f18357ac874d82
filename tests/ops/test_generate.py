"""`generate`, against `model.generate`."""

import copy
import io
import runpy
import sys

import pytest
import torch
import transformers
from ops.distributions import assert_follows, exact_distribution
from support import REPOSITORY

VOCAB = 203
GREEDY = {"max_new_tokens": 12, "do_sample": False}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def small_model(family="Llama", device="cpu", **settings):
    """Its biases and norms are random too, and its attention is far from uniform."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": VOCAB, "head_dim": 16}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
    if family == "Llama":
        counts["num_attention_heads"] = 4
    config = getattr(transformers, f"{family}Config")(**sizes | counts | tokens | settings)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in name, std=0.2)
    return model.eval().to(device)


def batch(*lengths, device="cpu"):
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    tokens = torch.randint(1, VOCAB, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def assert_same(ops, model, **arguments):
    ours, theirs = ops.generate(model, **arguments), model.generate(**arguments)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return ours


WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | SHORT}),
        ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("Mistral", {"sliding_window": 9}),
        ("Qwen2", WINDOWS),
        (
            "Qwen3",
            {"head_dim": 128, "rope_parameters": YARN | SHORT, "max_position_embeddings": 128},
        ),
        ("Qwen3", WINDOWS),
    ],
)
def test_tokens_and_logits_equal_those_of_transformers(ops, device, family, settings):
    model = small_model(family, device, **settings)
    for lengths in (5,), (60, 1, 23):
        arguments = batch(*lengths, device=device) | GREEDY | EVERYTHING
        ours, theirs = ops.generate(model, **arguments), model.generate(**arguments)
        assert type(ours) is type(theirs)
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 1, 64, 100])
@pytest.mark.parametrize("lengths", [(187, 58), (1,) * 120 + (700,)], ids=["few keys", "many keys"])
def test_steps_that_cross_into_a_new_page(ops, device, lengths, window):
    heads = {"num_attention_heads": 18, "num_key_value_heads": 1, "head_dim": 10}
    model = small_model("Mistral", device, sliding_window=window, **heads)
    ours = ops.generate(model, **batch(*lengths, device=device), **GREEDY, **EVERYTHING)
    for row in 0, len(lengths) - 1:
        length = lengths[row]
        with torch.no_grad():
            exact = model(ours.sequences[row : row + 1, -length - 12 : -1]).logits[0, -12:]
        torch.testing.assert_close(torch.stack(ours.logits)[:, row], exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh"])
def test_other_activations(ops, activation):
    assert_same(ops, small_model(hidden_act=activation), **batch(40), **GREEDY)


def assert_logits_as_exact(ops, model, prompts):
    """They are as near to float64's as those of transformers are, for the same tokens."""
    length = prompts["input_ids"].shape[1]
    ours = ops.generate(model, **prompts, **GREEDY, **EVERYTHING)
    with torch.no_grad():
        theirs, exact = (
            each(ours.sequences).logits[:, length - 1 : -1]
            for each in (model, copy.deepcopy(model).double())
        )
    error, allowed = (torch.stack(ours.logits, 1) - exact), theirs - exact
    assert error.norm() <= allowed.norm()
    assert (error.norm(dim=(0, 2)) <= 2 * allowed.norm(dim=(0, 2))).all()


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("lengths", [(40,), (3,) * 12])
def test_narrow_logits_are_as_exact_as_those_of_transformers(ops, device, family, narrow, lengths):
    model = small_model(family, device).to(narrow)
    assert_logits_as_exact(ops, model, batch(*lengths, device=device))


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize("head_dim", [64, 80, 128])
def test_narrow_logits_with_real_head_sizes(ops, device, family, head_dim):
    model = small_model(family, device, head_dim=head_dim).bfloat16()
    assert_logits_as_exact(ops, model, batch(187, 187, device=device))


def test_many_rows_chunked_prompts_and_a_cache_that_grows(ops, device, monkeypatch):
    monkeypatch.setattr(sys.modules["kiln_ops._decoder"], "_FIRST_ROOM", 2)
    model, prompts = small_model(device=device), batch(*range(30, 65), device=device)
    ours = ops.generate(model, **prompts, **GREEDY, prefill_chunk_size=100)
    assert torch.equal(ours, model.generate(**prompts, **GREEDY))


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


def test_end_tokens_and_the_streamer(ops, device):
    model, prompts = small_model(device=device), batch(9, 4, 6, device=device)
    free = model.generate(**prompts, **GREEDY)[:, 9:]
    model.generation_config.eos_token_id = free[[0, 1, 2], [1, 6, 3]].tolist()
    ours, theirs = Recorder(), Recorder()
    ended = ops.generate(model, **prompts, **GREEDY, streamer=ours)
    assert torch.equal(ended, model.generate(**prompts, **GREEDY, streamer=theirs))
    assert ended.shape[1] <= 9 + 7
    assert ours.calls == theirs.calls
    assert_same(ops, model, **prompts, **GREEDY, min_new_tokens=5)
    assert_same(ops, model, **prompts, **GREEDY, min_length=12, pad_token_id=None)
    assert_same(ops, model, **prompts, **GREEDY, eos_token_id=None)


def test_options_are_merged_as_in_transformers(ops):
    model, prompts = small_model(), batch(9, 4)
    with pytest.warns(UserWarning, match="max_length"):
        assert assert_same(ops, model, **prompts).shape == (2, 29)
    model.generation_config.update(max_length=14, repetition_penalty=3.0)
    assert assert_same(ops, model, input_ids=prompts["input_ids"].int()).shape == (2, 14)
    config = transformers.GenerationConfig(max_new_tokens=7)
    assert assert_same(ops, model, **prompts, generation_config=config).shape == (2, 16)
    assert_same(ops, model, **prompts, num_beams=1, use_cache=False, logits_processor=None)


def test_sampling(ops, device):
    model, prompt = small_model(device=device), batch(5, device=device)
    options = {
        "temperature": 1.5,
        "top_k": 20,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 2.0,
    }
    arguments = prompt | options | EVERYTHING | {"do_sample": True, "max_new_tokens": 3}
    ours = ops.generate(model, **arguments, num_return_sequences=600, seed=4)
    first = exact_distribution(ours.logits[0][0], prompt["input_ids"][0], **options)
    assert_follows(ours.sequences[:, 5], first)
    for row in range(3):
        last = exact_distribution(ours.logits[2][row], ours.sequences[row, :-1], **options)
        torch.testing.assert_close(ours.scores[2][row].softmax(0), last.float())
    torch.testing.assert_close(ours.scores[0][:1], model.generate(**arguments).scores[0])


def test_each_step_and_each_seed_draws_afresh(ops, device):
    model, prompt = small_model(device=device), batch(2, device=device)
    model.lm_head.weight.data.zero_()

    def draw(**seed):
        return ops.generate(model, **prompt, max_new_tokens=30, do_sample=True, **seed)[0].tolist()

    assert len(set(draw(seed=1))) > 20
    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert draw() == first != second
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        draw()


def test_the_model_is_left_alone_and_its_changes_are_seen(ops, device):
    model, prompts = small_model(device=device), batch(7, 3, device=device)
    before, names = copy.deepcopy(model), set(vars(model))
    ops.generate(model, **prompts, **GREEDY, repetition_penalty=1.1)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert (set(vars(model)), model.generation_config) == (names, before.generation_config)
    first = assert_same(ops, model, **prompts, **GREEDY)
    model.model.layers[0].mlp.up_proj.weight.data.neg_()
    second = assert_same(ops, model, **prompts, **GREEDY)
    model.lm_head = torch.nn.Linear(64, VOCAB, device=device)
    third = assert_same(ops, model, **prompts, **GREEDY)
    assert first.tolist() != second.tolist() != third.tolist()


def test_what_keeps_the_values_is_accepted(ops):
    model, prompts = small_model(), batch(7)
    expected = model.generate(**prompts, **GREEDY)
    model(**prompts, output_hidden_states=True)
    ops.patch(model)
    with torch.inference_mode():
        assert torch.equal(ops.generate(model, **prompts, **GREEDY), expected)


@pytest.mark.parametrize(
    "option",
    [
        {"num_beams": 2},
        {"logits_processor": [lambda tokens, scores: scores]},
        {"stopping_criteria": [lambda tokens, scores: True]},
        {"bad_words_ids": [[1]]},
        {"forced_eos_token_id": 0},
        {"cache_implementation": "quantized"},
        {"inputs_embeds": torch.zeros(1, 3, 64)},
        {"output_hidden_states": True},
        {"max_new_token": 5},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_are_not_implemented_are_named(ops, option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        ops.generate(small_model(), **batch(3), **option)


class Adapted(torch.nn.Linear):
    lora_A = None


def replace_weight(module, change):
    module.weight = torch.nn.Parameter(change(module.weight.data), requires_grad=False)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda m, mlp: setattr(mlp, "up_proj", Adapted(64, 96)), "up_proj is a .*Adapted.*LoRA"),
        (lambda m, mlp: mlp.register_forward_hook(print), "layers.1.mlp has the forward hook"),
        (lambda m, mlp: m.register_forward_pre_hook(print), "the model has the forward hook"),
        (lambda m, mlp: setattr(mlp, "forward", abs), "layers.1.mlp was replaced"),
        (lambda m, mlp: setattr(mlp, "_hf_hook", None), "layers.1.mlp is offloaded"),
        (lambda m, mlp: setattr(mlp, "act_fn", torch.nn.ReLU()), "act_fn is a .*ReLU"),
        (lambda m, mlp: mlp.to("meta"), "gate_proj.weight is .* on meta"),
        (lambda m, mlp: replace_weight(mlp.up_proj, torch.Tensor.char), "up_proj.weight is .*int8"),
        (
            lambda m, mlp: replace_weight(mlp.up_proj, lambda w: w[1:]),
            "up_proj.weight has the shape",
        ),
        (lambda m, mlp: m.double(), "float64"),
        (lambda m, mlp: setattr(m.model.rotary_emb, "rope_type", "dynamic"), "dynamic"),
        (lambda m, mlp: setattr(m.generation_config, "typical_p", 0.5), "typical_p=0.5"),
        (lambda m, mlp: m.train(), "dropout"),
    ],
)
def test_models_that_would_compute_something_else_are_named(ops, alter, message):
    model = small_model(attention_dropout=0.1)
    alter(model, model.model.layers[1].mlp)
    with pytest.raises(NotImplementedError, match=message):
        ops.generate(model, **batch(3), **GREEDY)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, NotImplementedError, "Linear, not the ForCausalLM"),
        ({"input_ids": [[1, 2]]}, TypeError, "not list"),
        ({"input_ids": torch.tensor([1, 2])}, ValueError, "input_ids has the shape"),
        ({"input_ids": torch.tensor([[1, VOCAB]])}, ValueError, f"holds {VOCAB}"),
        ({"attention_mask": torch.tensor([[1, 0]])}, ValueError, 'padding_side="left"'),
        ({"attention_mask": torch.ones(1, 3)}, ValueError, "attention_mask has the shape"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"max_length": 2}, ValueError, "the prompt has 2 tokens"),
        ({"do_sample": True, "temperature": 0.0}, ValueError, "do_sample=False"),
        ({"num_return_sequences": 2}, ValueError, "needs do_sample"),
        ({"eos_token_id": "</s>"}, ValueError, "eos_token_id must hold integers"),
    ],
)
def test_bad_input_is_named(ops, change, error, message):
    with pytest.raises(error, match=message):
        ops.generate(**{"model": small_model(), "input_ids": torch.tensor([[1, 2]])} | change)


def test_autocast_to_another_dtype_is_refused(ops):
    with torch.autocast("cpu"), pytest.raises(NotImplementedError, match="autocast"):
        ops.generate(small_model(), **batch(3))


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smollm():
    """The folder of the downloaded model."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except Exception as error:  # Each HTTP client of the hub's library has its own errors.
        pytest.skip(f"needs the model hub: {error}")


def test_smollm_gives_the_tokens_of_transformers(ops, smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm, padding_side="left")
    texts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return"]
    assert_same(ops, model, **tokenizer(texts, padding=True, return_tensors="pt"), **GREEDY)


def test_smollms_logits_in_bf16(ops, smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    # One prompt is too small a sample: most of a step's error is one shift of all of its logits.
    texts = [f"Chapter {number}. In the" for number in "123456789"]
    texts += [f"{letter} is short for the" for letter in "ABCDEFGHIJKLMNO"]
    tokens = torch.tensor([ids[:4] for ids in tokenizer(texts).input_ids])
    prompts = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    assert_logits_as_exact(ops, model, prompts)


def test_the_chat_example(ops, smollm, monkeypatch, capsys):
    arguments = ["--model", smollm, "--temperature", "0", "--max-new-tokens", "9"]
    monkeypatch.setattr(sys, "argv", ["chat.py", *arguments])
    monkeypatch.setattr(sys, "stdin", io.StringIO("What is the capital of France?\n"))
    runpy.run_path(str(REPOSITORY / "examples/chat.py"), run_name="__main__")
    assert "Paris" in capsys.readouterr().out
