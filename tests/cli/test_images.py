import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor
from transformers.image_utils import load_image

from helpers import IMAGE_FLAGS, cli, train, write_reviews
from hf_dropaut import DropAutError
from hf_dropaut.cli.data.images import ImageExamples, fit_image_processor
from hf_dropaut.cli.data.settings import AUGMENTATIONS, DataSettings
from hf_dropaut.cli.data.splits import load_splits
from zoo import build

pytestmark = pytest.mark.filterwarnings("ignore:The validation set has only")


def photo_folders(root):
    """Every mode, mixed sizes, a rotated photo, and the litter that file managers leave."""
    rng, rotated = np.random.default_rng(0), Image.Exif()
    rotated[0x0112] = 6
    for name, brightness in (("test", 0), ("light & <b>", 130)):
        (root / name).mkdir(parents=True)
        for index, mode in enumerate(["RGB", "L", "P", "RGBA", "1", "LA"] * 2):
            pixels = rng.integers(brightness, brightness + 120, (3 + 15 * index, 130, 3), dtype=np.uint8)
            Image.fromarray(pixels).convert(mode).save(root / name / f"{index}.png")
        Image.fromarray(pixels[:40]).save(root / name / "rotated.JPG", exif=rotated)
        Image.fromarray(pixels).convert("CMYK").save(root / name / "print.jpeg")
        for litter in ("Thumbs.db", "._0.png", ".DS_Store"):
            (root / name / litter).write_bytes(b"litter")
    return root


def train_split(path):
    return load_splits(DataSettings(train_file=str(path)), 0).train


def test_evaluation_batches_are_what_the_saved_processor_makes(tmp_path):
    split = train_split(photo_folders(tmp_path / "photos"))
    processor = fit_image_processor(split, 16)
    pixels = ImageExamples(split, processor, ["flip"]).batch(range(len(split)))["pixel_values"]
    processor.save_pretrained(tmp_path)
    images = [load_image(row["image"]) for row in split.inputs()]  # as pipeline() opens them
    assert any(image.size == (40, 130) for image in images)
    assert torch.equal(pixels, AutoImageProcessor.from_pretrained(tmp_path)(images, return_tensors="pt").pixel_values)
    torch.testing.assert_close(pixels.mean((0, 2, 3)), torch.zeros(3), atol=0.01, rtol=0)
    torch.testing.assert_close(pixels.std((0, 2, 3)), torch.ones(3), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_follows_its_seed_alone(tmp_path, name):
    split = train_split(photo_folders(tmp_path))
    examples, state = ImageExamples(split, fit_image_processor(split, 16), [name]), torch.get_rng_state()
    plain, first, again, other = (examples.batch([0, 1] * 64, seed)["pixel_values"] for seed in (None, 1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, plain)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"<html>"), "is unreadable"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), r"is unreadable \(.*truncated"),
        (lambda path: Image.new("1", (8000, 8000)).save(path), "is over the limit of 50,000,000 pixels"),
        (lambda path: Image.new("I;16", (8, 8)).save(path), "has more than 8 bits"),
        (lambda path: path.unlink(), r"is unreadable \(.*No such file"),
    ],
)
def test_a_bad_image_is_named_with_its_row(tmp_path, write, message):
    photo_folders(tmp_path)
    rows = [(f"test\\{index}.png", index % 2) for index in range(12)]
    table = str(write_reviews(tmp_path / "list.csv", rows, ("file", "label")))

    def read():
        return fit_image_processor(load_splits(DataSettings(None, None, table, table, table), 0).train, 8)

    read()  # what is cached must not hide the change
    write(tmp_path / "test" / "5.png")
    with pytest.raises(DropAutError, match=f"list.csv, row 7: .*5.png {message}"):
        read()


def test_training_on_class_folders(tmp_path):
    for split in ("train", "test"):
        photo_folders(tmp_path / "photos" / split)
    results = train(tmp_path / "run", *IMAGE_FLAGS, "--dataset_name", tmp_path / "photos", "--num_train_epochs", 10)
    assert results["run"]["examples"] == {"train": 25, "validation": 3, "test": 28}
    assert results["test_accuracy"] > 0.8


def folders_of(root, *names):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for index in range(10):
            Image.new("RGB", (2, 2), (number, index, 0)).save(root / name / f"{index}.png")
    return str(root)


@pytest.mark.parametrize("flag", ["dataset_name", "train_file"])
@pytest.mark.parametrize(
    ("names", "classes", "test_rows"),
    [
        (["Training/a", "Training/b", "Testing/a", "Testing/b"], ["a", "b"], 20),
        (["seg_train/seg_train/a", "seg_train/seg_train/b", "TestSet/b"], ["a", "b"], 10),
        (["train/a/images", "train/b/images", "val/images", "test/images"], ["a", "b"], 2),
        (["car/images", "train/images"], ["car", "train"], 2),
        (["car", "train"], ["car", "train"], 2),
    ],
)
def test_folders_of_splits_are_told_from_folders_of_classes(tmp_path, flag, names, classes, test_rows):
    splits = load_splits(DataSettings(**{flag: folders_of(tmp_path, *names)}), 0)
    assert (splits.classes, len(splits.test), len(splits.train.table.rows)) == (classes, test_rows, 20)


@pytest.mark.parametrize("names", [["lernen/a", "lernen/b", "prüfen/a", "prüfen/b"], ["train", "test"]])
def test_splits_are_not_learned_as_classes(tmp_path, names):
    with pytest.raises(DropAutError, match="look like splits.*--test_file"):
        load_splits(DataSettings(folders_of(tmp_path, *names)), 0)


def test_training_a_timm_model(tmp_path):
    model = build(
        "wrapped-timm-resnet", pretrained_cfg={"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3}
    )
    model.save_pretrained(tmp_path / "timm")
    flags = ("--model_name_or_path", tmp_path / "timm", "--train_file", photo_folders(tmp_path / "photos"))
    results = train(tmp_path / "run", *IMAGE_FLAGS, *flags, "--num_train_epochs", 2)
    assert [site for site in results["drop_rates"] if "path" not in site] == [
        *(f"blocks.{i}.conv" for i in range(4)),
        "head",
    ]
    assert AutoImageProcessor.from_pretrained(tmp_path / "run").data_config["input_size"] == (3, 32, 32)
    assert cli("predict", tmp_path / "run", tmp_path / "photos/test/0.png") == 0


@pytest.mark.parametrize("normalize", [True, False])
def test_small_images_of_one_size_skip_the_processor_but_match_it(normalize):
    split = load_splits(DataSettings("sklearn:digits"), 0).train
    examples, indices = ImageExamples(split, fit_image_processor(split, 8, normalize=normalize)), [1200, 0, 99, 100, 0]
    fast = pickle.loads(pickle.dumps(examples)).batch(indices)["pixel_values"]
    assert examples.is_grid
    examples.is_grid = False
    assert torch.equal(fast, examples.batch(indices)["pixel_values"])
    assert (fast.min() < 0) == normalize
