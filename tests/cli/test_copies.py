"""Copies of a row, and telling whether data have changed."""

import numpy as np
import pytest
from PIL import Image

from helpers import write_reviews
from hf_dropaut import DropAutError
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.data.splits import load_splits

pytestmark = pytest.mark.filterwarnings("ignore:The validation set has only")
ROWS = [(f"film {number}", "abc"[number % 3]) for number in range(60)]


def splits_of(path, rows, seed=0, **options):
    return load_splits(DataSettings(train_file=str(write_reviews(path, rows)), **options), seed)


def indices(splits):
    return [part.indices.tolist() for part in splits.parts().values()]


@pytest.mark.parametrize("seed", range(4))
def test_copies_stay_on_one_side(tmp_path, seed):
    rows = [*ROWS, *((text.upper(), label) for text, label in ROWS), *((f"{t}  ", "a") for t, _ in ROWS[::2])]
    parts = indices(splits_of(tmp_path / "a.csv", rows, seed))
    train, validation, test = ({rows[index][0].lower().strip() for index in part} for part in parts)
    assert len(train) + len(validation) + len(test) == len(ROWS)
    assert sum(map(len, parts)) == len(rows)
    assert all(14 <= len(part) <= 15 for part in parts[1:])


def test_copies_of_an_image_under_other_names_stay_on_one_side(tmp_path):
    for number in range(80):
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("L", (4, 4), number % 20).save(folder / f"{number}.png")
    splits = load_splits(DataSettings(train_file=str(tmp_path)), 0)
    shades = [{Image.open(row["image"]).getpixel((0, 0)) for row in part.inputs()} for part in splits.parts().values()]
    assert list(map(len, shades)) == [16, 2, 2]


def test_a_seed_keeps_its_splits_of_data_without_copies(tmp_path):
    """Checkpoints and kept benchmark runs depend on these."""
    assert indices(splits_of(tmp_path / "a.csv", ROWS, max_train_samples=6)) == [
        [16, 21, 32, 39, 43, 50],
        [2, 6, 12, 37, 40, 44],
        [15, 31, 33, 41, 49, 56],
    ]


def test_one_copy_changes_few_rows(tmp_path):
    before = indices(splits_of(tmp_path / "a.csv", ROWS, max_train_samples=20))
    rows = list(ROWS)
    rows[before[2][0]] = (ROWS[before[0][0]][0], rows[before[2][0]][1])
    after = indices(splits_of(tmp_path / "a.csv", rows, max_train_samples=20))
    assert after != before
    assert all(len(set(new) - set(old)) <= 2 for new, old in zip(after, before, strict=True))
    assert indices(splits_of(tmp_path / "a.csv", rows, max_train_samples=20, split_copies=True)) == before


def test_every_class_stays_in_train_when_copies_outnumber_the_held_out_share(tmp_path):
    splits = splits_of(tmp_path / "a.csv", [("w", "a"), ("x", "a"), ("y", "a"), ("z", "b")] * 25)
    assert [np.bincount(part.labels).tolist() for part in splits.parts().values()] == [[25, 25], [25], [25]]
    with pytest.raises(DropAutError, match="counting the copies of a row as one"):
        splits_of(tmp_path / "a.csv", [("x", "a"), ("y", "b")] * 25)


def test_the_test_rows_that_were_trained_on(tmp_path):
    test = str(write_reviews(tmp_path / "test.csv", [("new", "a"), ("Film 7", "a"), ("film 70", "b")]))
    splits = splits_of(tmp_path / "a.csv", ROWS, test_file=test, validation_file=test)
    assert splits.test_in_train().tolist() == [False, True, False]


def test_the_digest_follows_the_content_and_not_the_file(tmp_path):
    held = str(write_reviews(tmp_path / "held.csv", ROWS[:5]))
    other = str(write_reviews(tmp_path / "other.csv", ROWS[5:10]))

    def digest(rows, name="a.csv", validation=held, test=held):
        return splits_of(tmp_path / name, rows, validation_file=validation, test_file=test).digest()

    assert digest(ROWS) == digest(ROWS, "moved.csv", test=other)
    edits = [[("Film 0", "a"), *ROWS[1:]], [("film 0", "b"), *ROWS[1:]], ROWS[::-1]]
    assert len({digest(ROWS), digest(ROWS, validation=other), *map(digest, edits)}) == 5
