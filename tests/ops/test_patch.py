import copy
import io

import pytest
import torch

transformers = pytest.importorskip("transformers")

FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3"]


def small_model(family="Llama", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 203, "head_dim": 16}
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
    assert set(counts) <= operators_called(lambda: step(patched, tokens))
    assert not set(counts) & operators_called(lambda: step(original, tokens))


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "relu"])
def test_other_activations_and_a_given_count(ops, activation):
    model, tokens = small_model(hidden_act=activation), torch.randint(203, (2, 19))
    expected = step(model, tokens, num_items_in_batch=torch.tensor(50))
    assert ("geglu" in ops.patch(model)) == (activation != "relu")
    torch.testing.assert_close(step(model, tokens, num_items_in_batch=torch.tensor(50)), expected)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_autocast_with_checkpointing(ops, device, family):
    model, tokens = small_model(family).to(device), torch.randint(203, (2, 19), device=device)
    model.gradient_checkpointing_enable()

    def gradients(enabled):
        with torch.autocast(device, torch.bfloat16, enabled):
            return torch.cat([each.flatten() for each in step(model, tokens)[2:]])

    exact, theirs = gradients(False), gradients(True)
    ops.patch(model)
    assert (gradients(True) - exact).norm() <= 2 * (theirs - exact).norm()


def test_copies_use_their_own_weights(ops):
    model, tokens, file = small_model(), torch.randint(203, (1, 9)), io.BytesIO()
    ops.patch(model)
    expected = model(tokens).logits
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert all(torch.equal(each(tokens).logits, expected) for each in copies)


def test_a_patched_model_compiles_whole(ops):
    model, tokens, called = small_model(), torch.randint(203, (2, 9)), set()
    ops.patch(model)

    def backend(graph, inputs):
        called.update(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert compiled(tokens, labels=tokens).loss == model(tokens, labels=tokens).loss
    names = "rms_norm", "apply_rope", "swiglu", "cross_entropy"
    assert {f"kiln_ops.{name}.default" for name in names} <= called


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
