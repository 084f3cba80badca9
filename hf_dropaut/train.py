"""`accelerate launch -m hf_dropaut.train ...`, the same as `hf-dropaut train ...`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
