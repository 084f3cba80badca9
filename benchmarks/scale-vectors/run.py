"""What a 20-epoch fit of the classifier's scale vector costs for BERT-base, in forward passes over the data."""

import argparse
import statistics
import time

import torch
from transformers import BertConfig, BertForSequenceClassification

import hf_dropaut as hd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=24, help="of 8 texts; a sixth of them are for validation")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = hd.patch_model(BertForSequenceClassification(BertConfig())).to(device).eval()
    batches = [
        {"input_ids": torch.randint(1000, (8, args.tokens), device=device), "labels": torch.randint(2, (8,))}
        for _ in range(args.batches)
    ]
    split, ratios = len(batches) // 6, []
    model(batches[0]["input_ids"])  # warm up
    for _ in range(args.repeats):
        start = time.perf_counter()
        with torch.no_grad():
            for batch in batches:
                model(batch["input_ids"]).logits.cpu()
        middle = time.perf_counter()
        hd.fit_scale_vectors(model, batches[split:], batches[:split], epochs=20)
        ratios.append((time.perf_counter() - middle) / (middle - start))
    print(f"Fit / forward pass: {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
