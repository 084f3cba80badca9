"""The card's picture of the tokens that a model keeps. It is of a fixed example, never of the user's rows."""

from pathlib import Path
from typing import Any

from matplotlib import cbook
from PIL import Image

from hf_dropaut.skipping import scorers_of
from hf_dropaut.skipping.picture import plot_kept_tokens

from .plots import KEPT_PATCHES, KEPT_WORDS

_TEXT = (
    "We saw this film on a wet Sunday afternoon, mostly because the earlier showing of something else had sold out. "
    "It follows a lighthouse keeper and his grown daughter through one winter on a small island, and for the first "
    "twenty minutes I feared that it would be dull. I was wrong. The acting is superb, the dialogue is dry and very "
    "funny, and the storm in the middle is the most frightening thing that I have watched in years. There is a subplot "
    "about a missing boat that goes nowhere, and the music is sometimes too loud, but these are small faults. The "
    "cinema was about half full, and we had to walk to the station afterwards because the buses had stopped. We talked "
    "about the ending the whole way home. A beautiful, moving piece of work, which I would gladly see again."
)
_PHOTO = "grace_hopper.jpg"  # in the public domain; it comes with Matplotlib


def draw_kept_tokens(folder: Path, model: Any, processor: Any) -> None:
    """Draw the picture into `folder`, unless the model skips nothing of the example."""
    if scorers_of(model) is None:
        return
    is_image = model.main_input_name == "pixel_values"
    path = folder / (KEPT_PATCHES if is_image else KEPT_WORDS)
    path.parent.mkdir(exist_ok=True)
    example = _photo() if is_image else _TEXT
    if plot_kept_tokens(model, example, processor, path).all():
        path.unlink()


def _photo() -> Image.Image:
    with Image.open(str(cbook.get_sample_data(_PHOTO, asfileobj=False))) as photo:
        return photo.convert("RGB")
