"""The note that a patched model's own `push_to_hub` puts in its card, for people who do not have this package."""

import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

INSTALL = "To install hf_dropaut, which is not on PyPI, run `pip install .` in a clone of its repository."
_START, _END = "<!-- hf_dropaut: loading -->", "<!-- /hf_dropaut: loading -->"
_NOTE = """\
## Loading this model needs hf_dropaut

It was saved with the dropout layers of the hf_dropaut package. Without that package, Transformers reports an unknown
model type, `hf_dropaut`, and suggests an upgrade, which will not help.

{install}

```python
import hf_dropaut as hd

model = hd.load("{repo}")
```

After that import, `pipeline()` and the Auto classes load it too. `hd.export_plain(model)` gives a stock model."""


def upload_with_note(model: Any, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any) -> Any:
    """Upload as the stock class does. `push_to_hub` and `save_pretrained(push_to_hub=True)` both end in this call."""
    path = Path(working_dir, "README.md")
    card = ModelCard.load(path) if path.is_file() else ModelCard("---\nlibrary_name: transformers\n---\n")
    others = re.sub(f"{_START}.*?{_END}", "", card.text, flags=re.DOTALL).strip()
    card.text = f"\n{_START}\n{_NOTE.format(install=INSTALL, repo=repo_id)}\n{_END}\n\n{others}\n"
    card.save(path)
    return model.stock_class._upload_modified_files(model, working_dir, repo_id, *args, **kwargs)
