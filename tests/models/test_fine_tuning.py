"""LoRA with PEFT, the Trainer, DDP and FSDP2."""

import copy

import pytest
import torch

import perfkernels
from tests.kernels.support import DEVICE, run_python
from tests.models.support import TOKENS, converted, distance, int8_layers, language_model, logits, prepared

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:a model that was prepared", "ignore:fan_in_fan_out")


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", **options))


def train(model, steps=4):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(steps):
        model.train()(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.mark.parametrize(
    ("name", "change", "rotate", "safe_merge", "use_dora"),
    [
        ("llama", prepared, True, False, False),
        ("llama", prepared, False, True, True),
        ("llama", converted, True, False, False),
        ("gpt2", prepared, True, False, False),
        ("t5", prepared, False, False, False),
    ],
)
def test_lora_trains_merges_and_saves(tmp_path, name, change, rotate, safe_merge, use_dora):
    model = change(language_model(name), rotate=rotate)
    before = logits(model)
    adapted = train(with_lora(model, use_dora=use_dora))
    after = logits(adapted)
    merged = adapted.merge_and_unload(safe_merge=safe_merge)
    assert distance(logits(merged), after) < 0.15 * distance(before, after)
    assert all(layer.is_prepared == (change is prepared) for layer in int8_layers(merged))
    merged.save_pretrained(tmp_path)
    loaded = type(merged).from_pretrained(tmp_path).to(DEVICE).requires_grad_(False)  # as `merged` is
    assert torch.equal(
        logits(loaded if change is prepared else converted(loaded, rotate=rotate)), logits(merged)
    )


def test_a_base_can_be_converted_under_its_adapters(tmp_path):
    adapted = prepared(train(with_lora(language_model("llama")), 1), rotate=True)
    merged = adapted.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert torch.equal(
        logits(type(merged).from_pretrained(tmp_path).to(DEVICE).requires_grad_(False)), logits(merged)
    )


@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer(tmp_path, lora):
    model = converted(language_model("llama"), rotate=True)
    if lora:
        perfkernels.prepare_for_eval(model)
        model.save_pretrained(tmp_path / "base")
        model = with_lora(type(model).from_pretrained(tmp_path / "base").to(DEVICE))
    before, loss = copy.deepcopy(model), model(input_ids=TOKENS, labels=TOKENS).loss.item()
    options = {
        "max_steps": 3,
        "learning_rate": 0.02,
        "gradient_checkpointing": True,
        "bf16": DEVICE == "cuda",
    }
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=DEVICE == "cpu", **options)
    data = [{"input_ids": row, "labels": row} for row in TOKENS.tolist()]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert model(input_ids=TOKENS, labels=TOKENS).loss < loss and (tmp_path / "checkpoint-3").exists()
    for new, old in zip(model.parameters(), before.parameters(), strict=True):
        assert torch.equal(new, old) != new.requires_grad


def test_ddp_fsdp2_and_tensor_parallelism(tmp_path):
    run_python(
        "-m", "tests.models.two_ranks", tmp_path / "store", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"
    )
