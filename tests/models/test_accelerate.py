"""`accelerate` against the libraries' own code: each family, and then what a model goes through."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels._runtime import op
from perfkernels.models import acceleration, attention, flow, fusing, patches
from perfkernels.switchback import passes
from tests.kernels.support import COMPILE_BACKEND, DEVICE
from tests.models.accelerated import HALF, INT8, TIGHT, accelerate, infer, pair, step
from tests.models.families import CASES, IS_TOKEN, NAMES, TOKENS, WIDTH, make, noise
from tests.models.support import distance, int8_layers

pytestmark = pytest.mark.usefixtures("small_layers_gain")


def assert_near(actual, expected, limit):
    """A gradient that is zero by symmetry, as that of k's bias, is judged by the size of the others.

    One behind a ReLU has more error than the output, since a value near zero may change its sign.
    """
    assert actual[0].dtype == expected[0].dtype and distance(actual[0], expected[0]) <= limit
    assert actual[1].keys() == expected[1].keys()
    typical = torch.stack([gradient.float().norm() for gradient in expected[1].values()]).median()
    for name, gradient in expected[1].items():
        error = (actual[1][name].float() - gradient.float()).norm()
        assert error <= 5 * limit * max(gradient.float().norm(), typical / 4), name


@pytest.mark.parametrize("name", NAMES)
def test_a_family_gives_its_librarys_outputs_and_gradients(name, fused_calls):
    plain, fast = pair(name, int8=False)
    expected = step(plain, name)
    fused_calls.clear()
    assert_near(step(fast, name), expected, TIGHT)
    assert distance(infer(fast, name), expected[0]) <= TIGHT
    assert len(fused_calls) == 4 and not int8_layers(fast)

    assert accelerate(fast).converted
    actual = step(fast, name)
    assert_near(actual, expected, INT8)
    assert distance(actual[0], expected[0]) > 1e-4
    assert type(fast).__name__ == type(plain).__name__ and list(fast.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize(
    ("name", "weight_gradient"),
    [("bert", "16-bit"), ("dit", "8-bit"), ("llama", "16-bit"), ("sana", "16-bit")],
)
def test_under_autocast(name, weight_gradient):
    plain, fast = pair(name, weight_gradient=weight_gradient)
    assert_near(step(fast, name, autocast=True), step(plain, name, autocast=True), INT8)


@pytest.mark.parametrize("name", ["roberta", "dinov2"])
def test_dropout_draws_the_librarys_numbers(name):
    plain, fast = pair(name, int8=False)
    expected = step(plain.train(), name)
    assert_near(step(fast.train(), name), expected, TIGHT)
    assert distance(step(plain.eval(), name)[0], expected[0]) > 0.05


def test_a_block_with_an_inner_hook_a_new_module_or_another_attention_runs_itself(fused_calls):
    plain, fast = pair("vit", int8=False, exclude="patch_embeddings")
    fused_calls.clear()
    for model in (plain, fast):
        first, second = (module for module in model.modules() if type(module).__name__ == "ViTLayer")
        hook = first.mlp.fc1.register_forward_hook(lambda _, __, y: 2 * y)
        second.mlp.activation_fn = nn.Tanh()
    assert torch.equal(infer(fast, "vit"), infer(plain, "vit")) and not fused_calls
    hook.remove()
    infer(fast, "vit")
    assert len(fused_calls) == 1
    fast.set_attn_implementation("eager")
    assert len(fast(noise(fast, 1, 3, 8, 8), output_attentions=True).attentions) == 2


def doubled(forward):
    return lambda self, x: forward(self, x) * 2


def other_gelu(_):
    return lambda self, x: self.fc2(nn.functional.gelu(self.fc1(x), approximate="tanh"))


def with_dropout(forward):
    return lambda self, x: nn.functional.dropout(forward(self, x), 0.5, self.training)


def renamed(_):
    return lambda self, x: self.missing


@pytest.mark.parametrize("change", [doubled, other_gelu, with_dropout, renamed])
def test_a_library_that_has_changed_a_block_is_noticed(change, monkeypatch):
    from transformers.models.vit.modeling_vit import ViTMLP

    monkeypatch.setattr(ViTMLP, "forward", change(ViTMLP.forward))
    with torch.device("meta"):  # so it cannot depend on the model's own values
        report = accelerate(CASES["vit"].make())
    assert not report.fused and len(report.unfused) == 2 and len(report.converted) >= 12
    assert "left 2: it has an option, or is of a version, that perfkernels does not know" in str(report)


def test_a_decoders_last_norm_is_one_kernel_unless_it_has_changed(monkeypatch):
    monkeypatch.setattr(fusing, "rms_norm", spy := mock.Mock(wraps=fusing.rms_norm))
    model = make("llama")
    norm, x = model.model.norm, noise(model, 3, WIDTH)
    expected, kind = norm(x), type(norm)
    assert accelerate(model, int8=False).norms == ["model.norm"]
    spy.reset_mock()
    assert distance(norm(x), expected) <= TIGHT and spy.call_count == 1
    assert norm(x.to(HALF)).dtype == torch.float32 and spy.call_count == 1
    monkeypatch.setattr(kind, "forward", lambda self, x: self.weight * nn.functional.rms_norm(x, (WIDTH,)))
    assert "model.norm" in accelerate(model, int8=False).unfused and type(norm) is kind


@pytest.mark.parametrize(
    ("name", "tokens", "trains", "kernel"),
    [
        ("torch", 5, False, "_attend_to_projection"),
        ("torch", 128, False, None),
        ("torch", 128, True, "_attend_to_projection"),
        ("clip", 7, True, "_attend_to_projection"),
        ("llama", 7, True, "attend"),
    ],
)
def test_dense_attention_is_ours_where_that_beats_cudnn(name, tokens, trains, kernel, monkeypatch):
    plain, fast = (model.to(HALF) for model in pair(name, int8=False))
    monkeypatch.setattr(attention, "_is_hopper", lambda _: True)
    spies = {name: mock.Mock(wraps=getattr(attention, name)) for name in ("attend", "_attend_to_projection")}
    x = noise(plain, 2, tokens, WIDTH) if name == "torch" else TOKENS[:, :tokens]
    with mock.patch.multiple(attention, **spies), torch.set_grad_enabled(trains):
        assert distance(fast(x)[0], plain(x)[0]) < 0.03
    assert [name for name, spy in spies.items() if spy.called] == [kernel] * bool(kernel)


@pytest.mark.parametrize("name", ["vit", "siglip", "dinov2", "dit", "sana", NAMES[-2]])
def test_a_patch_embedding_writes_its_channels_last_until_it_is_restored(name):
    plain = make(name)
    (path,) = accelerate(fast := copy.deepcopy(plain), int8=False).patches
    conv = fast.get_submodule(path)
    x = noise(plain, 2, conv.in_channels, 9, 14)  # with pixels to spare
    assert distance(conv(x), plain.get_submodule(path)(x)) <= TIGHT and conv(x).stride(1) == 1
    assert distance(conv(x[0]), conv(x)[0]) <= TIGHT
    assert not accelerate(fast, exclude=path).patches and type(conv) is nn.Conv2d
    accelerate(fast)
    perfkernels.restore(fast)
    assert type(conv) is nn.Conv2d and vars(conv).keys() == vars(plain.get_submodule(path)).keys()


def test_patches_of_any_size_are_embedded_and_other_convolutions_are_left():
    conv = nn.Conv2d(3, 8, (2, 3), (2, 3), device=DEVICE)
    x = noise(conv, 2, 3, 4, 6)
    expected = conv(x)
    assert patches.fuse_patches(conv, expected.numel())
    assert distance(conv(x), expected) <= TIGHT and conv(x).stride(1) == 1 and conv(x[:1]).is_contiguous()
    for options in ({"stride": 1}, {"padding": 1}, {"dilation": 2}, {"groups": 2}):
        assert not patches.fuse_patches(nn.Conv2d(4, 4, 2, **{"stride": 2} | options), 1)


def test_an_encoder_that_has_changed_keeps_its_padding(monkeypatch):
    from transformers.models.bert.modeling_bert import BertEncoder

    def forward(self, hidden_states, attention_mask=None, own=BertEncoder.forward, **more):
        return own(self, hidden_states.cumsum(1), attention_mask, **more)

    monkeypatch.setattr(BertEncoder, "forward", forward)
    report = accelerate(make("bert"))
    assert (len(report.fused), report.unpadded, list(report.unfused)) == (2, [], ["encoder"])


def test_a_fused_module_falls_back_to_the_librarys_forward_of_the_time(monkeypatch):
    from transformers.models.bert.modeling_bert import BertEncoder

    pair("bert")

    def forward(self, hidden_states, attention_mask=None, own=BertEncoder.forward, **more):
        calls.append(self)
        return own(self, hidden_states, attention_mask, **more)

    calls = []
    monkeypatch.setattr(BertEncoder, "forward", forward)
    monkeypatch.setattr(acceleration, "FEWEST_VALUES", 10**9)
    fast = pair("bert")[1]
    calls.clear()
    infer(fast, "bert")
    assert calls == [fast.encoder] and fusing.is_fused(fast.encoder)


def test_accelerate_draws_no_random_numbers_and_keeps_the_parameters():
    model = make("llama")
    parameters, state = list(model.parameters()), torch.get_rng_state()
    report = accelerate(model, exclude=["model.layers.0", "model.layers.1.mlp.up_proj"])
    assert torch.equal(state, torch.get_rng_state())
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert report.fused == ["model.layers.1"] and report.unfused == {"model.layers.0": "filtered out by name"}
    assert [name.rpartition(".")[2] for name in report.converted] == [
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "down_proj",
    ]
    assert "shares its input" in report.left["model.layers.1.mlp.gate_proj"]
    with pytest.raises(ValueError, match="weight_gradient"):
        accelerate(model, weight_gradient="4-bit")


def test_few_rows_run_in_16_bits_and_so_does_decoding(monkeypatch, fused_calls):
    monkeypatch.setattr(acceleration, "FEWEST_ROWS", 22)
    plain, fast = pair("llama")
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    fused_calls.clear()
    actual, expected = (model.generate(TOKENS, **options).logits for model in (fast, plain))
    assert max(map(distance, actual, expected)) <= TIGHT and len(fused_calls) == 2
    longer = TOKENS.repeat(1, 2)
    assert distance(fast(longer).logits, plain(longer).logits) > 3e-3
    errors = perfkernels.measure_error(fast, lambda model: model(TOKENS).logits)
    assert len(errors.layers) == 14 and min(errors.output, *errors.layers.values()) > 1e-3


def test_a_model_of_no_known_family_still_gets_int8_layers(capsys):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8))
    assert perfkernels.accelerate(model).converted == ["0"] and model[0].rotate
    assert "it knows none of them" in capsys.readouterr().out


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_each_block_twice(reentrant, fused_calls):
    _, fast = pair("bert")
    expected = step(fast.train(), "bert")
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fused_calls.clear()
    assert_near(step(fast, "bert"), expected, TIGHT)
    assert len(fused_calls) == 4


@pytest.mark.parametrize(
    "name",
    ["bert", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("llama", "dit", "sana", "timm", "torch"))],
)
def test_compiled_blocks_give_the_same(name, monkeypatch):
    """On a CPU too it traces the operators, as on a GPU, and they then run their references."""
    _, fast = pair(name)
    expected, can_run = step(fast, name, autocast=True), op._kernels_can_run
    monkeypatch.setattr(
        op, "_kernels_can_run", lambda tensors: torch.compiler.is_compiling() or can_run(tensors)
    )
    if name in ("bert", "llama"):
        monkeypatch.setattr(passes, "_FEWEST_TO_OVERWRITE", 2)
    torch.compiler.reset()
    next(filter(fusing.layer_groups, fast.modules())).compile(fullgraph=True, backend=COMPILE_BACKEND)
    assert_near(step(fast, name, autocast=True), expected, 0.02)
    if DEVICE == "cuda":
        assert distance(infer(fast, name), expected[0]) < INT8


def test_lora_trains_on_the_librarys_code_and_its_merge_is_fused_again(fused_calls):
    peft = pytest.importorskip("peft")
    _, fast = pair("llama")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    before, adapted = infer(fast, "llama"), peft.get_peft_model(fast, config)
    fused_calls.clear()
    after, gradients = step(adapted, "llama")
    assert not fused_calls and len(gradients) == 8
    merged = infer(adapted.merge_and_unload(), "llama")
    assert len(fused_calls) == 2 and distance(merged, after) < distance(before, after) / 4


def test_a_block_with_an_adapter_that_is_off_is_left_since_it_may_be_turned_on():
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(make("llama"), peft.LoraConfig(r=4, target_modules=["v_proj"]))
    with adapted.disable_adapter():
        report = accelerate(adapted)
    assert not report.fused and all("self_attn.v_proj is a peft." in why for why in report.unfused.values())


def test_a_small_input_or_a_wrong_one_goes_to_the_library(monkeypatch, fused_calls):
    _, fast = pair("pixart")
    x, timestep = noise(fast, 1, 4, WIDTH), noise(fast, 1, 6 * WIDTH)
    with pytest.raises(ValueError, match=f"takes {WIDTH} features"):
        fast.transformer_blocks[0](x, encoder_hidden_states=x[..., :32], timestep=timestep)
    monkeypatch.setattr(acceleration, "FEWEST_VALUES", 21 * WIDTH + 1)
    plain, fast = pair("bert", int8=False)
    fused_calls.clear()
    assert torch.equal(fast(TOKENS, IS_TOKEN)[0], plain(TOKENS, IS_TOKEN)[0]) and not fused_calls
    monkeypatch.setattr(acceleration, "FEWEST_VALUES", 4 * 48 * WIDTH)
    fast = pair("sana", int8=False)[1]
    fused_calls.clear()
    infer(fast, "sana")
    assert [call.x.numel() for call in fused_calls] == [48 * WIDTH] * 2


def test_a_frozen_model_passes_gradients_to_its_input():
    plain, fast = pair("bert")
    for model in (plain, fast):
        model.encoder.requires_grad_(False)
        model.encoder.layer[1].attention.self.key.weight.requires_grad_()
    assert_near(step(fast, "bert"), step(plain, "bert"), INT8)


@pytest.mark.parametrize("name", ["llama", "sana"])
def test_a_prepared_model_keeps_its_bits_through_saving(name, tmp_path):
    plain, fast = pair(name)
    expected = infer(fast, name)
    perfkernels.prepare_for_eval(fast)
    assert torch.equal(infer(fast, name), expected)
    fast.save_pretrained(tmp_path)
    loaded = type(fast).from_pretrained(tmp_path).to(DEVICE)
    assert distance(infer(loaded, name), expected) < INT8
    assert len(accelerate(loaded).fused) == 2
    with mock.patch.object(flow, "_apart", side_effect=AssertionError("not in a chain")):
        assert torch.equal(infer(loaded, name), expected)
    # Each layer now finds its own smoothing, and so they cannot share codes.
    loaded.load_state_dict(plain.state_dict())
    assert distance(infer(loaded, name), infer(plain, name)) < INT8


def test_copies_pickles_and_restore(fused_calls):
    plain, fast = pair("sana")
    expected, stream = infer(fast, "sana"), io.BytesIO()
    torch.save(fast, stream)
    for twin in (copy.deepcopy(fast), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        fused_calls.clear()
        assert torch.equal(infer(twin, "sana"), expected) and len(fused_calls) == 2
    block = pickle.dumps(fast.transformer_blocks[0])
    with mock.patch("diffusers.__version__", "9"), pytest.warns(UserWarning, match="runs unfused"):
        assert type(pickle.loads(block)) is type(plain.transformer_blocks[0])
    perfkernels.restore(fast)
    assert [(type(m), vars(m).keys()) for m in fast.modules()] == [
        (type(m), vars(m).keys()) for m in plain.modules()
    ]
    assert torch.equal(infer(fast, "sana"), infer(plain, "sana"))


@pytest.fixture
def hub_or_cache(monkeypatch):
    """A download from a hub that does not answer would be retried for most of a minute."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.get_session().head(hub.constants.ENDPOINT, timeout=10)
    except Exception:  # its kind depends on the hub's HTTP client
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.skipif(DEVICE == "cuda", reason="it tests the recipe, and would compile kernels for new widths")
@pytest.mark.parametrize("name", ["cross-encoder/ms-marco-MiniLM-L6-v2", "google/vit-base-patch16-224"])
def test_a_pretrained_classifier_keeps_its_predictions(name, hub_or_cache):
    transformers, is_text = pytest.importorskip("transformers"), "MiniLM" in name
    kind = (
        transformers.AutoModelForSequenceClassification
        if is_text
        else transformers.AutoModelForImageClassification
    )
    try:
        model = kind.from_pretrained(name).to(DEVICE)
        tokenize = transformers.AutoTokenizer.from_pretrained(name) if is_text else None
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    if is_text:
        passages = [
            "Paris is the capital of France.",
            "France lies in the west of Europe.",
            "Bees make honey.",
        ]
        questions = ["What is the capital of France?"] * 3
        inputs = tokenize(questions, passages, padding=True, return_tensors="pt").to(DEVICE)
    else:
        stripes = torch.arange(64.0, device=DEVICE).mul(0.6).sin().sign()
        inputs = {
            "pixel_values": (stripes[:, None] * stripes).expand(1, 3, -1, -1),
            "interpolate_pos_encoding": True,
        }
    with torch.no_grad():
        expected = model(**inputs).logits.flatten()
        assert len(accelerate(model).fused) == model.config.num_hidden_layers
        actual = model(**inputs).logits.flatten()
    assert actual.argmax() == expected.argmax() and 1e-4 < distance(actual, expected) < INT8
