"""Small files for the tasks other than classification."""

import json
import random

TASKS = ("multi-label", "regression", "token-classification", "causal-lm")
TAGS = {"the": "O", "saw": "O", "a": "O", "red": "B-COLOUR", "fox": "B-ANIMAL"}


def write_task(folder, task, count=300):
    rng = random.Random(0)
    texts = [rng.sample(list(TAGS), rng.randint(2, 4)) for _ in range(count)]
    if task == "causal-lm":
        (path := folder / "lines.txt").write_text("\n".join(" ".join(words) for words in texts))
        return path

    def row(words):
        if task == "regression":
            return {"text": " ".join(words), "label": 10_000.5 + 1000 * ("red" in words) + 2000 * ("fox" in words)}
        if task == "multi-label":
            return {"text": " ".join(words), "labels": [TAGS[word][2:].lower() for word in words if TAGS[word] != "O"]}
        return {"tokens": words, "ner_tags": [TAGS[word] for word in words]}

    (path := folder / f"{task}.jsonl").write_text("\n".join(json.dumps(row(words)) for words in texts))
    return path
