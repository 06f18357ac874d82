import copy
import inspect
import io
import itertools

import pytest
import torch
import transformers
from torch import nn

FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3"]


def small_model(family="Llama", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 203, "head_dim": 16}
    settings |= {"pad_token_id": 0, "eos_token_id": 1}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **counts, **settings)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def step(model, tokens, **named):
    model.zero_grad()
    output = model(tokens, labels=tokens, **named)
    output.loss.backward()
    return [output.loss, output.logits, *(each.grad for each in model.parameters())]


def operators_called(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_logits_and_gradients_stay(ops, device, family):
    original, tokens = small_model(family).to(device), torch.randint(203, (2, 19), device=device)
    patched = copy.deepcopy(original)
    report = ops.patch(patched)
    norms = 9 if family == "Qwen3" else 5
    counts = {"cross_entropy": 1, "apply_rope": 2, "swiglu": 2, "rms_norm": norms}
    assert {operator: len(names) for operator, names in report.items()} == counts
    assert ops.patch(patched) == report
    assert patched.state_dict().keys() == original.state_dict().keys()
    torch.testing.assert_close(step(patched, tokens), step(original, tokens))
    events = {f"kiln_ops::{operator}" for operator in counts}
    assert events <= operators_called(lambda: step(patched, tokens))
    assert not events & operators_called(lambda: step(original, tokens))


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "gelu_new", "relu"])
def test_other_activations_and_a_given_count(ops, activation):
    model, tokens = small_model(hidden_act=activation), torch.randint(203, (2, 19))
    expected = step(model, tokens, num_items_in_batch=torch.tensor(50))
    assert ("geglu" in ops.patch(model)) == (activation != "relu")
    torch.testing.assert_close(step(model, tokens, num_items_in_batch=torch.tensor(50)), expected)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize("fuse_loss", [False, True])
def test_autocast_with_checkpointing(ops, device, family, fuse_loss):
    model, tokens = small_model(family).to(device), torch.randint(203, (2, 19), device=device)
    model.gradient_checkpointing_enable()

    def gradients(enabled):
        with torch.autocast(device, torch.bfloat16, enabled):
            return torch.cat([each.flatten() for each in step(model, tokens)[2:]])

    exact, theirs = gradients(False), gradients(True)
    ops.patch(model, fuse_loss=fuse_loss)
    assert (gradients(True) - exact).norm() <= 2 * (theirs - exact).norm()


def test_copies_use_their_own_weights(ops):
    model, tokens, file = small_model(), torch.randint(203, (1, 9)), io.BytesIO()
    ops.patch(model, fuse_loss=True)
    expected = model(tokens).logits
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert all(torch.equal(each(tokens).logits, expected) for each in copies)


@pytest.mark.parametrize(("family", "fuse_loss"), [("Llama", False), ("Gemma2", True)])
def test_a_patched_model_compiles_whole(ops, family, fuse_loss):
    model, tokens, called = small_model(family), torch.randint(203, (2, 9)), set()
    ops.patch(model, fuse_loss=fuse_loss)

    def backend(graph, inputs):
        called.update(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(*(way(tokens, labels=tokens).loss for way in (compiled, model)))
    names = ("geglu_tanh", "linear_cross_entropy") if fuse_loss else ("swiglu", "cross_entropy")
    assert {f"kiln_ops.{name}.default" for name in ("rms_norm", "apply_rope", *names)} <= called


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def double(module):
    module.register_forward_hook(lambda module, inputs, output: 2 * output)


def give_own_forward(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)


# What a user does to a layer, the module that is then left, and the reason given.
CHANGES = {
    "replaced": (lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()), "mlp", "it calls relu"),
    "hooked": (lambda layer: double(layer.mlp.act_fn), "mlp", "its act_fn has a hook"),
    "own activation": (lambda layer: give_own_forward(layer.mlp.act_fn), "mlp", "its act_fn has a"),
    "own forward": (lambda layer: give_own_forward(layer.mlp), "mlp", "a forward of its own"),
    "other kind": (lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()), None, None),
    "hooked gate": (lambda layer: double(layer.mlp.gate_proj), None, None),
    "own up": (lambda layer: give_own_forward(layer.mlp.up_proj), None, None),
    "frozen up": (lambda layer: layer.mlp.up_proj.requires_grad_(False), None, None),
    "hooked down": (lambda layer: double(layer.mlp.down_proj), None, None),
    "wrapped down": (
        lambda layer: setattr(layer.mlp, "down_proj", Doubled(layer.mlp.down_proj)),
        None,
        None,
    ),
    "hooked norm": (lambda layer: double(layer.input_layernorm), None, None),
    "eps": (lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.1), None, None),
}


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_users_change_holds_before_or_after_patching(ops, name, before):
    change, left, reason = CHANGES[name]
    original, tokens = small_model(), torch.randint(203, (2, 9))
    patched = copy.deepcopy(original)
    if not before:
        ops.patch(patched)
    for model in original, patched:
        change(model.model.layers[0])
    if before:
        report = ops.patch(patched)
        assert list(report.left) == ([f"model.layers.0.{left}"] if left else [])
        assert all(reason in text for text in report.left.values())
    torch.testing.assert_close(step(patched, tokens), step(original, tokens))


class Scale(nn.Module):
    """An RMS norm by another name and spelling."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return (1 + self.gain) * (torch.rsqrt(0.25 + (x * x).mean(dim=-1, keepdim=True)) * x)


class ClampedNorm(Scale):
    def forward(self, x):
        return self.gain * x.clamp(max=1e4) * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt()


class CountingNorm(Scale):
    def forward(self, x):
        self.calls = 1
        return x * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt()


class RoundingNorm(Scale):
    def forward(self, x):
        return (x * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt()).to(torch.float16).type_as(x)


class ColumnNorm(Scale):
    def forward(self, x):
        return x * (x.square().mean(0, keepdim=True) + 0.25).rsqrt()


class GlobalNorm(Scale):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + len(FAMILIES)).rsqrt()


def test_the_code_decides_and_not_the_name(ops):
    kinds = Scale, nn.LayerNorm, ClampedNorm, CountingNorm, RoundingNorm, ColumnNorm, GlobalNorm
    model = nn.Sequential(*(kind(8) if kind is nn.LayerNorm else kind() for kind in kinds))
    x = torch.randn(5, 8)
    expected, report = [module(x) for module in model], ops.patch(model)
    assert report == {"rms_norm": ["0"], "layer_norm": ["1"]}
    assert report.left == {
        "2": "its code cannot be followed: it uses Tensor.clamp",
        "3": "it sets self.calls",
        "4": "it rounds fp32 values to 16 bits",
        "5": "its formula is not that of any operator",
        "6": "it depends on FAMILIES",
    }
    torch.testing.assert_close([module(x) for module in model], expected)


@pytest.mark.parametrize("before", [True, False])
def test_another_rotation_stays(ops, monkeypatch, before):
    original, tokens = small_model(), torch.randint(203, (2, 9))
    patched = copy.deepcopy(original)
    ops.patch(patched)
    source = inspect.getmodule(type(original))
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q * 9, k))
    if before:
        assert "apply_rope" not in ops.patch(patched)
    torch.testing.assert_close(step(patched, tokens), step(original, tokens))


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Olmo2"])
def test_norms_keep_their_result_in_every_mix_of_dtypes(ops, device, family):
    original = small_model(family).model.norm.to(device)
    original.weight.data.normal_(std=0.01)
    patched, dtypes = copy.deepcopy(original), (torch.bfloat16, torch.float32, torch.float64)
    ops.patch(patched)
    for inner, outer in itertools.product(dtypes, dtypes):
        x = torch.randn(5, 64, device=device, dtype=outer, requires_grad=True)
        outputs = [norm.to(inner)(x) for norm in (patched, original)]
        gradients = [torch.autograd.grad(y, x, y.detach().sign())[0] for y in outputs]
        precision = 2**-6 if torch.bfloat16 in (inner, outer) else 1e-5
        for found, expected in outputs, gradients:
            assert found.dtype == expected.dtype
            assert (found - expected).norm() <= precision * expected.norm()


def test_a_replica_of_data_parallel_uses_its_own_weights(ops):
    model, x = small_model(), torch.randn(3, 64)
    ops.patch(model)
    replica = model.model.norm._replicate_for_data_parallel()
    replica.weight = -model.model.norm.weight.detach()
    torch.testing.assert_close(replica(x), -model.model.norm(x))
    assert "kiln_ops::rms_norm" in operators_called(lambda: replica(x))


def test_an_mlp_keeps_less_for_its_backward(ops):
    mlp, x = small_model().model.layers[0].mlp, torch.randn(7, 64, requires_grad=True)
    ops.patch(mlp)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), print):
        mlp(x)
    assert saved.count((7, 96)) == 2


def test_a_fused_loss_makes_no_logits_in_training_alone(ops, device):
    model, tokens = small_model().to(device), torch.randint(203, (2, 19), device=device)
    named = {"num_items_in_batch": 50}
    loss, logits, *gradients = step(model, tokens, **named)
    parameters = list(inspect.signature(model.forward).parameters)
    assert ops.patch(model, fuse_loss=True)["linear_cross_entropy"] == [""]
    assert list(inspect.signature(model.forward).parameters) == parameters
    torch.testing.assert_close(step(model, tokens, **named), [loss, None, *gradients])
    assert len(model(tokens, labels=tokens, return_dict=False, use_cache=False)) == 1
    torch.testing.assert_close(model(tokens).logits, logits)
    torch.testing.assert_close(model.eval()(tokens, labels=tokens).logits, logits)
    ops.patch(model.train())
    torch.testing.assert_close(model(tokens, labels=tokens).logits, logits)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("wraps", [True, False])
def test_a_wrapped_or_hooked_head_is_not_fused(ops, wraps, before):
    original, tokens = small_model(), torch.randint(203, (2, 9))
    patched = copy.deepcopy(original)
    ops.patch(patched, fuse_loss=not before)
    for model in original, patched:
        if wraps:
            model.lm_head = Doubled(model.lm_head)
        else:
            double(model.lm_head)
    if before:
        report = ops.patch(patched, fuse_loss=True)
        assert "linear_cross_entropy" not in report
        assert ("is wrapped" if wraps else "has a hook") in report.left[""]
    torch.testing.assert_close(step(patched, tokens), step(original, tokens))


def test_a_model_that_reads_its_logits_gets_them(ops):
    class Penalized(transformers.LlamaForCausalLM):
        def forward(self, tokens, labels):
            logits = torch.tanh(self.lm_head(self.model(tokens).last_hidden_state) / 2) * 3
            loss = self.loss_function(logits, labels, 203) + logits[:, 1:].square().mean()
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    model, tokens = Penalized(small_model().config), torch.randint(203, (2, 9))
    expected = step(model, tokens)
    ops.patch(model, fuse_loss=True)
    with pytest.warns(UserWarning, match="needs its logits"):
        torch.testing.assert_close(step(model, tokens), expected)


def test_a_loss_of_the_users_stays(ops):
    model = small_model()
    model.loss_function = lambda logits, **_: logits.sum()
    assert "cross_entropy" not in ops.patch(model)


def test_another_kind_of_model_is_refused(ops):
    with pytest.raises(ValueError, match="Linear has no module of Hugging Face's Llama"):
        ops.patch(torch.nn.Linear(2, 2))


def test_smollm2_writes_the_same_text(ops):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    chat = [{"role": "user", "content": "Why are bricks fired in a kiln?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    settings = {"do_sample": False, "min_new_tokens": 32, "max_new_tokens": 32}
    expected = model.generate(**prompt, **settings)
    assert len(ops.patch(model)["rms_norm"]) == 61
    assert torch.equal(model.generate(**prompt, **settings), expected)
