"""The files that sentence-transformers keeps beside a model. They decide, for one, whether scores pass a sigmoid."""

import json
import shutil
from pathlib import Path

from huggingface_hub import list_repo_files

from hf_dropaut.saved.files import fetch, loading

MODULES_FILE = "modules.json"
SETTINGS_FILES = (MODULES_FILE, "config_sentence_transformers.json", "sentence_bert_config.json")


def copy_sentence_transformers_files(source: str, target: Path) -> None:
    """Copy those that `source`, a folder or a Hub id, has: its settings, and the folders of its further modules."""
    with loading(source):
        for name in (*SETTINGS_FILES, *_module_files(source)):
            if path := fetch(source, name):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / name)


def _module_files(source: str) -> list[str]:
    listing = fetch(source, MODULES_FILE)
    folders = {Path(module["path"]) for module in json.loads(listing.read_bytes())} - {Path()} if listing else set()
    if not folders:
        return []
    root = Path(source)
    files = (
        [path.relative_to(root) for path in root.rglob("*")] if root.is_dir() else map(Path, list_repo_files(source))
    )
    return [path.as_posix() for path in files if folders.intersection(path.parents)]
