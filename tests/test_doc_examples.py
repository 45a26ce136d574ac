"""The Python examples of the docs: their imports run, and their calls fit the real signatures."""

import ast
import inspect
import re
import runpy
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import perfkernels
from tests.test_docs import PAGES

EXAMPLES = {
    f"{page.name}:{number}": textwrap.dedent(code)
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}
# Names that the examples leave to the text around them.
GIVEN = {"perfkernels": perfkernels, "torch": torch} | {
    name: getattr(perfkernels, name) for name in perfkernels.__all__
}


def resolve(node, names):
    """What an expression names, or None if that depends on the reader's own values."""
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := resolve(node.value, names)) is not None:
        return getattr(owner, node.attr)
    if isinstance(node, ast.Call):  # a module, from its class or from a class method
        maker = resolve(node.func, names)
        kind = getattr(maker, "__self__", maker)
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module):
            return kind.__new__(kind)
    return None


def bind_calls(code):
    names, nodes = dict(GIVEN), list(ast.walk(ast.parse(code)))
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and re.search("perf|torch", ast.unparse(node)):
            exec(ast.unparse(node), names)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            names[node.targets[0].id] = resolve(node.value, names)
    for call in nodes:
        if isinstance(call, ast.Call) and (function := resolve(call.func, names)) is not None:
            signature = inspect.signature(
                function.forward if isinstance(function, torch.nn.Module) else function
            )
            signature.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_examples_calls_fit_the_signatures(name):
    bind_calls(EXAMPLES[name])


@pytest.mark.parametrize(
    "code",
    [
        "perfkernels.gelu(x, approximately='tanh')",
        "perfkernels.nn.Missing(8)",
        "layer = perfkernels.nn.CompositeMHA.from_torch(mha)\nlayer.forward_packed()",
    ],
)
def test_a_wrong_example_is_found(code):
    with pytest.raises((TypeError, AttributeError)):
        bind_calls(code)


def test_the_calls_of_ragged_attention_run():
    rows, offsets = torch.randn(5, 2, 16), torch.tensor([0, 2, 5])
    names = dict.fromkeys("qkv", rows) | dict.fromkeys(("offsets", "key_offsets"), offsets)
    names |= {"max_len": 3, "max_key_len": 3}
    exec(EXAMPLES["ragged-attention.md:1"], dict(GIVEN), names)
    assert names["out"].shape == rows.shape


def test_the_example_of_offsets_from_a_mask_gives_sdpas_result():
    x, mask = torch.randn(2, 3, 1, 16), torch.tensor([[False, True, True], [True, False, True]])
    names = GIVEN | dict.fromkeys("qkv", x) | {"mask": mask}
    exec(EXAMPLES["transformers-attention.md:3"], names)
    expected = torch.nn.functional.scaled_dot_product_attention(*[x[:, :, 0]] * 3, mask[:, None])
    torch.testing.assert_close(names["out"][:, :, 0], expected * mask[..., None])


@pytest.mark.parametrize("command", ["convert_pretrained.py", "int8_quality.py MODEL", "fine_tune.py MODEL"])
def test_an_example_names_a_missing_text_before_it_loads_a_model(command, monkeypatch, capsys):
    pytest.importorskip("transformers")
    script, *arguments = command.split()
    monkeypatch.setattr(sys, "argv", [script, *arguments, "missing.txt"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / script), run_name="__main__")
    assert "can't open 'missing.txt'" in capsys.readouterr().err
