"""An accelerated encoder drops its padding, and a text model sends its mask to the host early."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels.models import execution, fusing, packing, prefetching
from tests.kernels.support import DEVICE
from tests.models.accelerated import INT8, TIGHT, accelerate, in_the_interpreter, pair
from tests.models.families import IS_TOKEN, TOKENS, WIDTH, make, noise
from tests.models.support import distance

pytestmark = pytest.mark.usefixtures("small_layers_gain")
PADDED = {"input_ids": TOKENS, "attention_mask": IS_TOKEN.long()}


def test_an_encoder_runs_only_real_tokens_and_gives_zeros_elsewhere(fused_calls):
    plain, fast = pair("bert", int8=False)
    inputs = {"input_ids": TOKENS, "attention_mask": IS_TOKEN.long(), "output_hidden_states": True}
    fused_calls.clear()
    actual, expected = fast(**inputs), plain(**inputs)
    assert [call.x.shape for call in fused_calls] == [(1, 16, WIDTH)] * 2  # 14 of 21, rounded up
    for ours, theirs in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert distance(ours, theirs * IS_TOKEN[..., None]) <= TIGHT
    assert actual[0] is actual.last_hidden_state and not actual[0][~IS_TOKEN].any()

    for module in fast.train().modules():  # only the attention's dropout is left, and it is tiny
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    fast.encoder.layer[0].attention.self.dropout.p = 1e-9
    assert distance(fast(**inputs)[0], actual[0]) <= TIGHT and isinstance(
        fused_calls[-1].mask, packing.Packing
    )


def test_a_mask_that_is_more_than_padding_or_a_hook_on_a_block_keeps_the_padding():
    plain, fast = pair("bert", int8=False)
    mask = (IS_TOKEN[:, None, None] & torch.ones(7, 7, device=DEVICE).bool().tril()) | torch.eye(
        7, device=DEVICE
    ).bool()
    assert distance(fast(TOKENS, mask)[0], plain(TOKENS, mask)[0]) <= TIGHT
    shapes = []
    fast.encoder.layer[1].register_forward_hook(lambda _, __, y: shapes.append(y.shape))
    assert distance(fast(TOKENS, IS_TOKEN)[0], plain(TOKENS, IS_TOKEN)[0]) <= TIGHT
    assert shapes == [(3, 7, WIDTH)]


def test_a_block_replayed_on_packed_rows_follows_each_batchs_lengths(monkeypatch):
    plain, fast = pair("torch", int8=False)
    in_the_interpreter(monkeypatch)
    monkeypatch.setattr(execution, "_run_steps", steps := mock.Mock(wraps=execution._run_steps))
    x = noise(plain, 3, 7, WIDTH)
    for lengths in ((4, 7, 3), (7, 1, 6), (5, 5, 5)):  # each rounds up to 16 rows
        is_token = torch.arange(7, device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
        expected = plain(x, src_key_padding_mask=~is_token)
        with torch.no_grad():
            assert distance(fast(x, src_key_padding_mask=~is_token)[is_token], expected[is_token]) <= TIGHT
    assert steps.call_count == 2  # of six blocks


@pytest.mark.gpu
def test_a_cuda_graph_captures_a_padded_batch():
    _, fast = pair("torch")
    x, padding, graph = noise(fast, 3, 7, WIDTH), ~IS_TOKEN, torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = fast(x, src_key_padding_mask=padding)
        with mock.patch.object(fusing, "packing_of", return_value=None):  # compiles the padded path
            fast(x, src_key_padding_mask=padding)
        with torch.cuda.graph(graph):
            actual = fast(x, src_key_padding_mask=padding)
    graph.replay()
    assert distance(actual[IS_TOKEN], expected[IS_TOKEN]) < INT8


@pytest.fixture
def prefetches(monkeypatch):
    monkeypatch.setattr(prefetching, "prefetched", spy := mock.Mock(wraps=prefetching.prefetched))
    return spy


def assert_same_tokens(fast, plain, **inputs):
    is_token = inputs["attention_mask"].bool()
    assert distance(fast(**inputs)[0][is_token], plain(**inputs)[0][is_token]) <= TIGHT


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_a_prefetched_mask_gives_the_bits_of_one_that_the_library_built(name, prefetches, fused_calls):
    plain, fast = pair(name, int8=False)
    holes = IS_TOKEN & (TOKENS % 3 != 1)
    for mask in (IS_TOKEN.long(), holes, holes * (TOKENS > 9).float(), torch.ones_like(TOKENS)):
        prefetches.reset_mock()
        early = fast(TOKENS, attention_mask=mask)[0]
        assert type(fused_calls[-1].mask) is (type(None) if mask.all() else packing.Packing)
        assert torch.equal(early, fast.forward(TOKENS, attention_mask=mask)[0])  # which runs no hook
        assert prefetches.call_count == 1
        assert_same_tokens(fast, plain, input_ids=TOKENS, attention_mask=mask)
    nothing = PADDED | {"attention_mask": torch.zeros_like(TOKENS)}
    assert distance(fast(**nothing)[0], plain(**nothing)[0]) <= TIGHT


def test_the_same_mask_with_new_values_is_read_anew():
    plain, fast = pair("bert", int8=False)
    mask = IS_TOKEN.clone()
    for _ in range(3):
        assert_same_tokens(fast, plain, input_ids=TOKENS, attention_mask=mask)
        mask.copy_(mask.roll(1, 0))


@pytest.mark.parametrize("path", ["", "encoder", "encoder.layer.1"])
def test_a_hook_sees_the_librarys_mask(path):
    shapes = []

    def note(_, args, kwargs, output):
        shapes.append((kwargs["attention_mask"] if "attention_mask" in kwargs else args[1]).shape)

    for model in pair("bert", int8=False):
        model.get_submodule(path).register_forward_hook(note, with_kwargs=True)
        model(**PADDED)
    assert shapes[0] == shapes[1]


def test_a_decoder_a_subclass_and_a_compiled_encoder_keep_their_mask(prefetches):
    plain, fast = pair("bert", int8=False)
    fast.config.is_decoder = plain.config.is_decoder = True
    assert_same_tokens(fast, plain, **PADDED, use_cache=False)

    class MeanPooled(type(plain)):
        def forward(self, input_ids, attention_mask):
            return (super().forward(input_ids, attention_mask)[0] * attention_mask[..., None]).mean(1)

    plain = make("bert")
    plain.__class__ = MeanPooled
    accelerate(fast := copy.deepcopy(plain), int8=False)
    assert distance(fast(**PADDED), plain(**PADDED)) <= TIGHT

    plain, fast = pair("bert", int8=False)
    fast.encoder.compile(backend="eager")
    assert_same_tokens(fast, plain, **PADDED)
    assert not prefetches.called


def test_a_library_whose_model_reads_the_mask_itself_is_noticed(prefetches, monkeypatch):
    kind = type(make("bert"))
    forward = kind.forward

    def counting(self, **inputs):
        output = forward(self, **inputs)
        output.pooler_output = output.pooler_output / inputs["attention_mask"].sum(1)[..., :1, None]
        return output

    monkeypatch.setattr(kind, "forward", counting)
    plain, fast = pair("bert", int8=False)
    assert_same_tokens(fast, plain, **PADDED)
    assert not prefetches.called


def test_prefetching_follows_copies_and_ends_with_the_unpadding(prefetches):
    plain, fast = pair("bert", int8=False)
    accelerate(fast, int8=False)
    for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        prefetches.reset_mock()
        assert_same_tokens(twin, plain, **PADDED)
        assert prefetches.call_count == 1
    perfkernels.restore(twin)
    accelerate(fast, int8=False, exclude="layer.0")
    assert not twin._forward_pre_hooks and not fast._forward_pre_hooks


@pytest.mark.gpu
def test_a_prefetched_mask_is_read_only_once_it_has_arrived():
    plain, fast = pair("bert", int8=False)
    for shift in range(3):
        torch.cuda._sleep(10**8)
        assert_same_tokens(fast, plain, input_ids=TOKENS, attention_mask=IS_TOKEN.roll(shift, 0))
