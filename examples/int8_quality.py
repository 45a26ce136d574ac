"""Measures what each int8 recipe costs a pretrained language model, against the same model in fp32.

    python examples/int8_quality.py HuggingFaceTB/SmolLM2-135M-Instruct /usr/share/games/fortunes/literature

It converts every linear layer but the output head, and prints the change in perplexity, and the cosine
between the converted weights' gradient, as one vector, and the true one. It needs transformers.
"""

import argparse
import math
from typing import Any

import torch
import transformers
from torch import Tensor

import perfkernels

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "rotate": {"rotate": True},
    "rotate, 8-bit": {"rotate": True, "weight_gradient": "8-bit"},
}
SEQUENCES, LENGTH = 4, 508


def load_model(name: str) -> tuple[Any, str]:
    config = transformers.AutoConfig.from_pretrained(name)
    if config.is_encoder_decoder:
        kind, loader = "encoder-decoder", transformers.AutoModelForSeq2SeqLM
    elif any(architecture.endswith("ForMaskedLM") for architecture in config.architectures):
        kind, loader = "masked", transformers.AutoModelForMaskedLM
    else:
        kind, loader = "causal", transformers.AutoModelForCausalLM
    return loader.from_pretrained(name, dtype=torch.float32).eval(), kind


def make_batch(name: str, kind: str, text: str) -> dict[str, Tensor]:
    """A masked model predicts every seventh token, and an encoder-decoder 3 in 20, as T5 was trained to."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < SEQUENCES * LENGTH:
        raise SystemExit(f"The text has {len(tokens)} tokens, and {SEQUENCES * LENGTH} are needed.")
    ids = torch.tensor(tokens[: SEQUENCES * LENGTH]).view(SEQUENCES, LENGTH)
    if kind == "causal":
        return {"input_ids": ids, "labels": ids}
    if kind == "encoder-decoder":
        groups, tail = ids[:, :500].view(SEQUENCES, 25, 20), ids[:, 500:]
        numbers = tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(25)])
        sentinels = torch.tensor(numbers).expand(SEQUENCES, -1)[..., None]
        tail[:, -1] = tokenizer.eos_token_id
        inputs = torch.cat((torch.cat((groups[..., :17], sentinels), 2).flatten(1), tail), 1)
        return {"input_ids": inputs, "labels": torch.cat((sentinels, groups[..., 17:]), 2).flatten(1)}
    masked = torch.arange(LENGTH) % 7 == 2
    ids[:, 0], ids[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    return {
        "input_ids": ids.masked_fill(masked, tokenizer.mask_token_id),
        "labels": ids.masked_fill(~masked, -100),
    }


def loss_and_gradient(model: Any, batch: dict[str, Tensor], weights: list[Tensor]) -> tuple[float, Tensor]:
    loss = model(**batch).loss
    return loss.item(), torch.cat(
        [gradient.flatten() for gradient in torch.autograd.grad(loss, weights)]
    ).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument(
        "text", type=argparse.FileType(encoding="utf-8-sig", errors="replace"), help="a file of English"
    )
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, kind = load_model(options.model)
    batch = make_batch(options.model, kind, options.text.read().replace("\n%\n", "\n\n"))
    model, batch = model.to(device), {name: tensor.to(device) for name, tensor in batch.items()}

    names = perfkernels.convert(model, min_features=1, verbose=False).converted
    perfkernels.restore(model)
    weights = [model.get_submodule(name).weight for name in names]
    loss, gradient = loss_and_gradient(model, batch, weights)
    print(f"{options.model} ({kind}): {len(names)} layers, perplexity {math.exp(loss):.2f} in fp32")
    for label, recipe in RECIPES.items():
        perfkernels.convert(model, min_features=1, verbose=False, **recipe)
        int8_loss, int8_gradient = loss_and_gradient(model, batch, weights)
        cosine = torch.cosine_similarity(int8_gradient, gradient, 0)
        print(
            f"{label:<14} perplexity {math.expm1(int8_loss - loss):+.2%}, gradient cosine {cosine:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
