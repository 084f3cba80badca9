"""`accelerate launch scripts/train.py ...`, the same as `hf-dropaut train ...`."""

import sys

from hf_dropaut.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
