"""Fine-tunes a pretrained encoder as a classifier: in bf16, and with each rotated int8 recipe.

    python examples/fine_tune.py sentence-transformers/all-MiniLM-L6-v2 FILE FILE...

Each file is a class, and holds passages between lines of one `%`. A fifth of them are held out. It exits with
1 if a recipe's accuracy on those is more than a point under bf16's. It needs transformers.
"""

import argparse
import statistics
import sys
from typing import Any

import torch
import transformers
from torch import Tensor

import perfkernels

RECIPES: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "rotate": {"rotate": True},
    "rotate, 8-bit": {"rotate": True, "weight_gradient": "8-bit"},
}


def classify(model: Any, data: dict[str, Tensor], rows: Tensor) -> Any:
    with torch.autocast(rows.device.type, torch.bfloat16):
        return model(**{name: tensor[rows] for name, tensor in data.items()})


def fine_tune(
    data: dict[str, Tensor], recipe: dict[str, Any] | None, seed: int, options: argparse.Namespace
) -> tuple[float, float]:
    """The held-out loss and accuracy."""
    torch.manual_seed(seed)
    labels = data["labels"]
    held_out, training = torch.randperm(len(labels)).to(labels.device).tensor_split([len(labels) // 5])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(options.files), dtype=torch.float32
    )
    model.to(labels.device).eval()  # without dropout, so that the runs differ only in precision
    if recipe is not None:
        perfkernels.convert(model, min_features=128, verbose=False, **recipe)
    batches = [
        rows for _ in range(options.epochs) for rows in training[torch.randperm(len(training))].split(64)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for rows in batches:
        classify(model, data, rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        result = classify(model, data, held_out)
    return result.loss.item(), (result.logits.argmax(1) == labels[held_out]).float().mean().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("files", type=argparse.FileType(encoding="utf-8-sig", errors="replace"), nargs="+")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if len(options.files) < 2:
        parser.error("give at least two files, one for each class")
    transformers.logging.set_verbosity_error()
    classes = [[text for text in file.read().split("\n%\n") if text.strip()] for file in options.files]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    passages = [text for texts in classes for text in texts]
    encoded = tokenizer(passages, padding=True, truncation=True, max_length=128, return_tensors="pt")
    encoded["labels"] = torch.tensor([label for label, texts in enumerate(classes) for _ in texts])
    data = dict(encoded.to("cuda" if torch.cuda.is_available() else "cpu"))

    print(f"{len(passages)} passages in {len(classes)} classes; means of {options.seeds} seeds")
    accuracies = []
    for label, recipe in RECIPES.items():
        runs = [fine_tune(data, recipe, seed, options) for seed in range(options.seeds)]
        loss, accuracy = map(statistics.fmean, zip(*runs, strict=True))
        accuracies.append(accuracy)
        print(f"{label:<14} held-out loss {loss:.4f}, accuracy {accuracy:.1%}", flush=True)
    return int(not min(accuracies) >= accuracies[0] - 0.01)


if __name__ == "__main__":
    sys.exit(main())
