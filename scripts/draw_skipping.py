"""Draw docs/kept_tokens.png from the benchmark's stock run on IMDb. The review was written for this picture."""

import argparse
from pathlib import Path

import hf_dropaut as hd
from benchmark_skipping import stock_run
from skipping_tasks import TASKS, Data, in_bf16

REVIEW = (
    "I saw this on a Tuesday afternoon, at the small cinema by the station, with my sister and two of her friends. "
    "The story follows a retired ferry pilot who returns to the island where he grew up, to sell his father's house. "
    "For the first twenty minutes I feared that it would be slow and predictable. I was wrong. The lead gives a "
    "wonderful, quiet performance, the script is sharp and often very funny, and the scenes on the water are simply "
    "beautiful. It was shot over one winter, mostly in a village on the north coast, and runs for a little under two "
    "hours. There is a dog in it, and a subplot about a lighthouse. By the end all four of us were in tears. "
    "It is the best film that I have seen this year, and I recommend it to anyone."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with a subfolder for each data set")
    parser.add_argument("--weights", type=Path, required=True, help="the benchmark's folder of weights")
    args = parser.parse_args()
    data = Data(TASKS["imdb"], args.data)
    model = stock_run(TASKS["imdb"], data, 1, args.weights / "imdb-stock-1.safetensors")
    with in_bf16():
        print(hd.fit_skipping(model, list(data.batches(data.validation[:200], 20))))
    hd.plot_kept_tokens(model, REVIEW, data.tokenizer, Path(__file__).parent.parent / "docs" / "kept_tokens.png")


if __name__ == "__main__":
    main()
