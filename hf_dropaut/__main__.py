"""`python -m hf_dropaut ...`, the same as `hf-dropaut ...`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
