import copy

import pytest
import torch

from perfkernels.nn import LiteMLA
from tests.kernels.support import DEVICE
from tests.kernels.test_lite_mla import in_torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def export(layer, path, dynamo):
    example = torch.randn(2, 8, layer.dim).to(layer.proj.weight)
    axes = {0: "batch", 1: "tokens"}
    sizes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(
        layer.eval(), (example,), path, input_names=["x"], opset_version=17, dynamo=dynamo, **sizes
    )
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {entry.domain: entry.version for entry in model.opset_import} == {"": 17}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    "dtype, qk_norm", [(torch.float32, False), (torch.float16, False), (torch.float16, True)]
)
def test_onnxruntime_agrees_at_other_sizes(tmp_path, dtype, qk_norm, dynamo):
    layer = LiteMLA(64, 2, use_bias=qk_norm, qk_norm=qk_norm, dtype=dtype)
    layer.proj.weight.data[3], layer.proj.bias.data[3] = 60000, 0
    exact_layer = copy.deepcopy(layer).double()
    run = export(layer.to(DEVICE), tmp_path / "layer.onnx", dynamo)
    for shape in [(1, 1, 64), (3, 50, 64)]:
        x = (torch.randn(shape) + 4).to(dtype)
        y, exact = run(x), in_torch(exact_layer, x.double())
        if dtype == torch.float16:
            assert exact.abs().max() > 65504 == y.abs().max()
            exact = exact.clamp(-65504, 65504)
        tolerance = 20 * torch.finfo(dtype).eps
        assert y.dtype == dtype
        torch.testing.assert_close(y.double(), exact, atol=tolerance, rtol=tolerance)
