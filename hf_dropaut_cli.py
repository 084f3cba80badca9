"""The entry point of `hf-dropaut`. Importing `hf_dropaut` loads Transformers, which `--help` should not wait for."""

import runpy
from pathlib import Path

main = runpy.run_path(str(Path(__file__).with_name("hf_dropaut") / "cli" / "__init__.py"))["main"]
