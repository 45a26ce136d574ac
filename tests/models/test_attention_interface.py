"""`attn_implementation="perfkernels"` against transformers' own implementations."""

import copy
import itertools
from unittest import mock

import pytest
import torch

import perfkernels
from tests.kernels.support import COMPILE_BACKEND, DEVICE
from tests.models.families import DECODER, IMAGE, IS_TOKEN, TEXT, TOKENS, WIDTH, noise
from tests.models.support import distance

transformers = pytest.importorskip("transformers")

TIGHT = 2e-3 if DEVICE == "cuda" else 2e-5
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BART = {"d_model": WIDTH, "vocab_size": 48} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": WIDTH}.items()
}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 3},
    "qwen2": DECODER | {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1},
    "llama4_text": DECODER
    | {"attention_chunk_size": 3, "head_dim": 32, "moe_layers": [], "intermediate_size_mlp": 8},
    "gemma2": DECODER | {"head_dim": 32, "sliding_window": 3},
    "gpt2": {
        "n_embd": WIDTH,
        "n_layer": 2,
        "n_head": 2,
        "vocab_size": 48,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "doge": DECODER,
    "mobilebert": TEXT | {"true_hidden_size": WIDTH, "intra_bottleneck_size": WIDTH, "embedding_size": 16},
    "bert": TEXT,
    "distilbert": {"dim": WIDTH, "hidden_dim": WIDTH, "n_heads": 2, "n_layers": 2, "vocab_size": 48}
    | {"dropout": 0.0, "attention_dropout": 0.0},
    "modernbert": TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "vit": IMAGE,
    "bart": BART,
    "t5": {"d_model": WIDTH, "d_ff": 8, "d_kv": 32, "num_heads": 2, "num_layers": 1, "vocab_size": 48},
}
# Two rows of packed sequences, one of which has a single token.
LENGTHS = [4, 1, 2, 2, 5]
ENDS = torch.tensor([0, *itertools.accumulate(LENGTHS)], device=DEVICE)
PACKED = {
    "input_ids": TOKENS[:2],
    "position_ids": torch.cat([*map(torch.arange, LENGTHS)]).view(2, 7).to(DEVICE),
}
PADDED = {"input_ids": TOKENS, "attention_mask": IS_TOKEN.long()}


@pytest.fixture
def kernel_calls(monkeypatch):
    import transformers.modeling_utils  # noqa: F401, which loads the adapter

    from perfkernels.integrations import transformers_attention as adapter

    monkeypatch.setattr(adapter, "attend", spy := mock.Mock(wraps=adapter.attend))
    return spy.call_args_list


def pair(name, auto="AutoModel", **changes):
    """With large weights, so that the attention is far from uniform."""
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | SPECIAL | changes)
    ours = getattr(transformers, auto).from_config(config, attn_implementation="perfkernels")
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    theirs = copy.deepcopy(ours.to(DEVICE).eval())
    theirs.set_attn_implementation("sdpa")
    return ours, theirs


def step(model, run):
    torch.manual_seed(1)
    y = run(model)
    gradients = torch.autograd.grad(y, list(model.parameters()), noise(model, *y.shape), allow_unused=True)
    return y.detach(), torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


def on(**inputs):
    return lambda model: model(**inputs)[0]


def one_by_one(model):
    parts = PACKED["input_ids"].flatten().split(LENGTHS)
    return torch.cat([model(input_ids=part[None])[0] for part in parts], 1).view(2, 7, -1)


def assert_same(actual, expected, limit=TIGHT):
    assert max(map(distance, actual, expected)) <= limit


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "llama4_text", "gpt2", "bert", "modernbert"])
def test_a_padded_batch_matches_sdpa_at_every_position(name, kernel_calls):
    ours, theirs = pair(name)
    for inputs in (PADDED, {"input_ids": TOKENS}):
        assert_same(step(ours, on(**inputs)), step(theirs, on(**inputs)))
    assert len(kernel_calls) == 4


def test_images_cross_attention_and_autocast(kernel_calls):
    ours, theirs = pair("vit")
    run = on(pixel_values=noise(ours, 3, 3, 8, 8))
    assert_same(step(ours, run), step(theirs, run))
    ours, theirs = pair("bart")
    for length in (5, 7):
        run = on(**PADDED, decoder_input_ids=TOKENS[:, :length], decoder_attention_mask=IS_TOKEN[:, :length])
        assert_same(step(ours, run), step(theirs, run))
    assert len(kernel_calls) == 2 + 2 * 3
    ours, theirs = pair("llama")
    with torch.autocast(DEVICE, torch.bfloat16):
        # Only at real tokens: for a query that sees no key, cuDNN does not give 0 as other backends do.
        assert distance(ours(**PADDED)[0][IS_TOKEN], theirs(**PADDED)[0][IS_TOKEN]) < 0.03
    assert kernel_calls[-1].args[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("llama", {"use_cache": False}),
        ("mistral", {"use_cache": False}),
        # In these cases transformers' own masks let the sequences see each other.
        ("mistral", {"use_cache": True}),
        ("gpt2", {"attention_mask": torch.ones_like(TOKENS[:2])}),
        ("bert", {}),
        ("modernbert", {"cu_seq_lens_q": ENDS, "cu_seq_lens_k": ENDS.clone()}),
        ("modernbert", {}),  # it keeps `position_ids` from its attention
    ],
)
def test_packed_sequences_match_each_one_alone(name, more, kernel_calls):
    ours, theirs = pair(name)
    expected = step(theirs, one_by_one)
    assert_same(step(ours, on(**PACKED, **more)), expected)
    assert len(kernel_calls) == 2
    with mock.patch("perfkernels.integrations.transformers_attention.WIDEST_HEAD", 0):
        assert_same(step(ours, on(**PACKED, **more)), expected)
    assert len(kernel_calls) == 2


def test_a_collators_batch_needs_no_copy_and_one_set_of_offsets(kernel_calls):
    ours, theirs = pair("llama")
    samples = [{"input_ids": part.tolist()} for part in PACKED["input_ids"].flatten().split(LENGTHS)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(samples)
    batch = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}
    del batch["labels"]
    values = []
    ours.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, y: values.append(y))
    assert distance(ours(**batch, use_cache=False)[0].view(2, 7, -1), one_by_one(theirs)) <= TIGHT
    first, second = (call.args for call in kernel_calls)
    assert first[3] is second[3] and first[2].data_ptr() == values[0].data_ptr() and first[2].shape[1] == 1
    with pytest.raises(ValueError, match="cu_seq_lens_q must end at the token count, 14"):
        ours(**batch | {"cu_seq_lens_q": ENDS[:-1]})


def test_packed_rows_may_be_padded_too():
    ours, theirs = pair("llama")
    padded = {name: torch.nn.functional.pad(value, (2, 1), value=1) for name, value in PACKED.items()}
    mask = torch.nn.functional.pad(torch.ones_like(TOKENS[:2]), (2, 1))
    assert distance(ours(**padded, attention_mask=mask)[0][:, 2:-1], one_by_one(theirs)) <= TIGHT


def test_a_decoders_positions_do_not_split_the_keys_of_its_cross_attention():
    ours, theirs = pair("gpt2", add_cross_attention=True)
    run = on(**PACKED, use_cache=False, encoder_hidden_states=noise(ours, 2, 7, WIDTH))
    assert_same(step(ours, run), step(theirs, run))


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_gives_sdpas_logits(cache, kernel_calls):
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    options |= {"cache_implementation": cache, "disable_compile": True}
    prompts = {name: value[1:] for name, value in PADDED.items()}
    assert_same(
        *(model.generate(**prompts, **options).logits for model in pair("qwen2", "AutoModelForCausalLM"))
    )
    assert cache or len(kernel_calls) == 2


def test_what_the_kernels_lack_goes_to_sdpa(kernel_calls):
    ours, theirs = pair("llama", attention_dropout=0.5)
    tree = (noise(ours, 3, 1, 7, 7) > 0) | torch.eye(7, dtype=torch.bool, device=DEVICE)
    run = on(input_ids=TOKENS, attention_mask=tree, position_ids=TOKENS % 3)
    assert_same(step(ours, run), step(theirs, run))
    assert_same(step(ours.train(), on(**PADDED)), step(theirs.train(), on(**PADDED)))
    assert_same(step(ours.eval().double(), on(**PADDED)), step(theirs.eval().double(), on(**PADDED)))
    run = on(**PADDED, decoder_input_ids=TOKENS)
    assert_same(*(step(model, run) for model in pair("t5")))  # it has a position bias
    assert not kernel_calls


@pytest.mark.parametrize("positions", [None, PACKED["position_ids"]], ids=["plain", "packed"])
@pytest.mark.parametrize(
    "overlay",
    [
        {"block_sequence_ids": torch.tensor([[-1, 0, 0, -1, -1, 1, 1]] * 2, device=DEVICE)},
        {"or_mask_function": lambda batch, head, query, key: key < 2},
        {"and_mask_function": lambda batch, head, query, key: (key != 1) | (query == 1)},
    ],
    ids=lambda overlay: next(iter(overlay)),
)
def test_a_models_own_pattern_is_kept(overlay, positions, kernel_calls):
    from transformers.masking_utils import create_causal_mask

    def run(model):
        x = noise(model, 2, 7, WIDTH)
        mask = create_causal_mask(model.config, x, None, None, positions, **overlay)
        return model(inputs_embeds=x, attention_mask=mask, use_cache=False)[0]

    assert distance(*map(run, pair("llama"))) <= TIGHT and not kernel_calls


def test_model_code_that_reads_the_mask_finds_sdpas():
    from transformers.masking_utils import create_causal_mask

    x = torch.empty(3, 7, WIDTH, device=DEVICE)
    ours, theirs = (create_causal_mask(model.config, x, IS_TOKEN, None) for model in pair("llama"))
    reads = (
        lambda m: m[:, 0],
        lambda m: ~m,
        lambda m: m == 0,
        lambda m: torch.where(m, 1, 2),
        lambda m: m.to(x),
    )
    assert all(torch.equal(read(ours), read(theirs)) for read in reads) and ours.shape == theirs.shape
    assert ours.to(DEVICE, non_blocking=True) is ours and ours.to("meta").band == ours.band


def test_what_neither_can_do_is_refused_by_name():
    with pytest.raises(ValueError, match=r"does not support.* softcap"):
        pair("gemma2")[0](TOKENS)
    ours = pair("llama")[0]
    for name, value in {"output_attentions": True, "softcap": 50.0, "s_aux": torch.zeros(2)}.items():
        with pytest.raises(ValueError, match=f"does not support {name}"):
            ours(TOKENS, **{name: value})
    config = transformers.AutoConfig.for_model("deberta", **TEXT)
    with pytest.raises(ValueError, match='DebertaModel does not support attn_implementation="perfkernels"'):
        transformers.AutoModel.from_config(config, attn_implementation="perfkernels")


@pytest.mark.parametrize("name", ["lfm2", "mobilebert", "doge"])
def test_packing_is_refused_where_other_layers_would_mix_the_sequences(name):
    ours, theirs = pair(name)
    for packed in (PACKED, {"input_ids": TOKENS[:2], "cu_seq_lens_q": ENDS}):
        with pytest.raises(ValueError, match=f"{type(ours).__name__} does not support packed sequences"):
            ours(**packed)
    padded = PADDED | {"position_ids": (IS_TOKEN.cumsum(1) - 1).clamp(min=0)}
    assert distance(ours(**padded)[0][IS_TOKEN], theirs(**padded)[0][IS_TOKEN]) <= TIGHT


def test_an_old_transformers_is_refused_by_name(monkeypatch):
    ours = pair("llama")[0]
    old = lambda batch_size, cache_position, kv_length: None  # noqa: E731
    monkeypatch.setattr("perfkernels.integrations.transformers_attention.sdpa_mask", old)
    with pytest.raises(ValueError, match=r"needs transformers 5\.4 or later"):
        type(ours)(ours.config)


def test_a_class_from_a_notebook_is_judged_by_its_base():
    def build(base, name, config):
        kind = type("Mine", (base,), {"__module__": "builtins"})  # which has no file either
        return kind(transformers.AutoConfig.for_model(name, **config, attn_implementation="perfkernels"))

    assert build(transformers.BertPreTrainedModel, "bert", TEXT).config._attn_implementation == "perfkernels"
    with pytest.raises(ValueError, match="Mine does not support"):
        build(transformers.Data2VecVisionPreTrainedModel, "data2vec-vision", IMAGE)


def test_positions_reach_the_attention_of_a_model_that_is_switched_and_accelerated(monkeypatch):
    monkeypatch.setattr("perfkernels.models.acceleration.FEWEST_VALUES", 0)
    model = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**CONFIGS["distilbert"]))
    model.to(DEVICE).eval()
    expected, unsplit = one_by_one(model), model(**PACKED)[0]
    model.set_attn_implementation("perfkernels")
    assert distance(model(**PACKED)[0], expected) <= TIGHT < distance(unsplit, expected)
    assert len(perfkernels.accelerate(model, int8=False, verbose=False).fused) == 2
    padded = {name: torch.nn.functional.pad(value, (0, 1)) for name, value in PACKED.items()}
    mask = torch.nn.functional.pad(torch.ones_like(TOKENS[:2]), (0, 1))
    assert distance(model(**padded, attention_mask=mask)[0][:, :-1], expected) <= TIGHT


def test_it_is_selected_on_loading_and_later_and_survives_checkpointing(tmp_path, kernel_calls):
    theirs = pair("llama")[1]
    theirs.save_pretrained(tmp_path)
    expected = step(theirs, one_by_one)
    loaded = type(theirs).from_pretrained(tmp_path, attn_implementation="perfkernels").to(DEVICE)
    theirs.set_attn_implementation("perfkernels")
    for model in (loaded, theirs):
        model.train().gradient_checkpointing_enable()
        assert_same(step(model, on(**PACKED)), expected)
    assert len(kernel_calls) == 8


def test_a_packed_batch_compiles_to_one_graph():
    ours, theirs = pair("mistral", num_hidden_layers=1)
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend=COMPILE_BACKEND if DEVICE == "cuda" else "eager")
    assert_same(step(ours, on(**PACKED, use_cache=False)), step(theirs, one_by_one))


def test_a_graph_that_has_no_room_for_the_sequences_says_so(monkeypatch):
    ours = pair("llama")[0].cpu()  # a failed assertion on a GPU would end the process's use of it
    inputs = {name: value.cpu() for name, value in PACKED.items()}
    expected, adapter = ours(**inputs)[0], "perfkernels.integrations.transformers_attention"
    monkeypatch.setattr(f"{adapter}.can_wait", lambda _: False)
    monkeypatch.setattr(f"{adapter}._GRAPH_SEQUENCES", 3)
    assert torch.equal(ours(**inputs)[0], expected)
    monkeypatch.setattr(f"{adapter}._GRAPH_SEQUENCES", 2)
    with pytest.raises(RuntimeError, match="pass cu_seq_lens_q"):
        ours(**inputs)
    assert distance(ours(**inputs, cu_seq_lens_q=ENDS.cpu())[0], expected) <= TIGHT


@pytest.mark.parametrize("name", ["mistral", "bert"])
def test_accelerate_keeps_it(name, kernel_calls, monkeypatch):
    monkeypatch.setattr("perfkernels.models.acceleration.FEWEST_VALUES", 0)
    ours, theirs = pair(name)
    report = perfkernels.accelerate(ours, int8=False, verbose=False)
    assert len(report.fused) == 2 and not report.unfused
    kernel_calls.clear()
    run = lambda model: model(**PADDED)[0][IS_TOKEN]  # noqa: E731
    assert_same(step(ours, run), step(theirs, run))
    assert len(kernel_calls) == (0 if report.unpadded else 2)
    assert_same(step(ours, on(**PACKED, cu_seq_lens_q=ENDS)), step(theirs, one_by_one))
    assert kernel_calls[-1].args[-1] is False  # only a fused block asks for the faster backward


def test_offsets_from_a_mask():
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 2, 1]], device=DEVICE)
    offsets, indices = perfkernels.offsets_from_mask(mask)
    assert (offsets.tolist(), offsets.dtype, indices.tolist()) == ([0, 2, 2, 4], torch.int32, [0, 1, 7, 8])
    with pytest.raises(TypeError, match="mask must be"):
        perfkernels.offsets_from_mask(mask.float())
    with pytest.raises(ValueError, match="mask must have 2 dimensions"):
        perfkernels.offsets_from_mask(mask[0])
