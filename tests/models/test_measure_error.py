import copy

import pytest
import torch
from torch import nn

import perfkernels
from perfkernels.nn import SwitchBackMLP
from tests.kernels.support import DEVICE, randn
from tests.models.support import convert, converted, distance, language_model, logits, mlp, prepared


def test_it_finds_the_layer_that_suffers_and_excluding_that_helps():
    original = nn.Sequential(*(nn.Linear(32, 32) for _ in range(11))).to(DEVICE)
    original[1].weight.data[0, 0] = 10
    model, x = converted(copy.deepcopy(original)), randn(50, 32)
    x[:, 0] = 0
    original[0].weight.data[0], original[0].bias.data[0] = 0, 0
    model.load_state_dict(original.state_dict())
    errors = perfkernels.measure_error(model, lambda m: m(x))
    assert errors.worst(1) == errors.above(0.05) == ["1"] and len(errors.layers) == 11
    assert errors.layers["1"] == pytest.approx(distance(model[1](original[0](x)), original[:2](x)), rel=1e-3)
    assert errors.output == pytest.approx(distance(model(x), original(x)), rel=1e-3)
    assert str(errors).splitlines()[1].split() == ["1", f"{errors.layers['1']:.2%}"]
    assert "and 9 more" in errors.table(2)
    convert(model, exclude=errors.worst(1))
    after = perfkernels.measure_error(model, lambda m: m(x))
    assert set(errors.layers) - set(after.layers) == {"1"} and max(after.layers.values()) < 0.02


def test_it_sees_into_fused_blocks_and_leaves_the_model_as_it_was():
    model = nn.Sequential(SwitchBackMLP(32, 64), nn.BatchNorm1d(32), nn.Dropout()).to(DEVICE)
    state, attributes = copy.deepcopy(model.state_dict()), set(vars(model[0].linear1))
    errors = perfkernels.measure_error(model, lambda m: m(randn(20, 32)))
    assert set(errors.layers) == {"0.linear1", "0.linear2"} and 0 < errors.output < 0.03
    torch.testing.assert_close(model.state_dict(), state)
    assert all(module.training for module in model.modules()) and set(vars(model[0].linear1)) == attributes


def test_a_prepared_model_says_what_is_not_counted():
    errors = perfkernels.measure_error(prepared(language_model("gpt2"), rotate=True), logits)
    assert len(errors.layers) == 4 and 0 < errors.output < 0.02 and "not counted" in str(errors)


def test_bad_arguments():
    with pytest.raises(ValueError, match="convert"):
        perfkernels.measure_error(mlp(), print)
    for run in (None, lambda model: {}):
        with pytest.raises(TypeError, match=r"^run "):
            perfkernels.measure_error(converted(mlp()), run)
