"""Converts a pretrained text classifier, and counts how often its predictions stay the same.

    pip install transformers
    python examples/convert_pretrained.py TEXT_FILE...

A file holds passages separated by blank lines, or by lines with a lone %, as fortune files do.
"""

import argparse
import copy
import re
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import perfkernels

FORMS: dict[str, dict[str, Any]] = {
    "global": {},
    "vector-wise": {"vector_wise_quantization": True},
    "rotated": {"rotate": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "files",
        nargs="+",
        type=argparse.FileType(encoding="utf-8-sig", errors="replace"),
        metavar="TEXT_FILE",
    )
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    options = parser.parse_args()
    text = "\n\n".join(file.read() for file in options.files)
    passages = sorted((passage for passage in re.split(r"\n%?\n", text) if passage.strip()), key=len)
    if not passages:
        parser.error("the files hold no text")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # The original stays plain torch, with no kernels from the hub.
    original = AutoModelForSequenceClassification.from_pretrained(options.model, use_kernels=False)
    original.to(device).eval()

    @torch.no_grad()
    def predictions(model: torch.nn.Module) -> torch.Tensor:
        batches = (passages[start : start + 32] for start in range(0, len(passages), 32))
        encoded = (
            tokenizer(b, padding=True, truncation=True, max_length=128, return_tensors="pt") for b in batches
        )
        return torch.cat([model(**batch.to(device)).logits.argmax(-1) for batch in encoded])

    expected = predictions(original)
    for form, settings in FORMS.items():
        model = copy.deepcopy(original)
        # This model is too narrow to gain speed; the question here is accuracy.
        perfkernels.convert(model, min_features=768, **settings)
        agreeing = int((predictions(model) == expected).sum())
        print(f"{form}: {agreeing} of {len(passages)} predictions agree ({agreeing / len(passages):.1%})")


if __name__ == "__main__":
    main()
