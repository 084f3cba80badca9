import os
import shutil
import tempfile

# These are read at import time, here and in the processes that tests start.
_CACHE = tempfile.mkdtemp(prefix="hf_dropaut_tests_")
os.environ.update(
    HF_DATASETS_CACHE=_CACHE,
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TQDM_DISABLE="1",
)

import pytest  # noqa: E402
import torch  # noqa: E402
from accelerate.state import AcceleratorState  # noqa: E402
from hypothesis import settings  # noqa: E402

from helpers import IMAGE_FLAGS, TEXT_FLAGS, train, write_reviews  # noqa: E402
from hf_dropaut.inference.scale_judging import Trial  # noqa: E402

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_unconfigure():
    shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def device():
    """The accelerator, if there is one. Trainers and commands find it by themselves."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    return write_reviews(tmp_path_factory.mktemp("data") / "reviews.csv")


@pytest.fixture(scope="session")
def text_run(tmp_path_factory, reviews):
    """The folder of a finished run on text. Tests must not change it."""
    folder = tmp_path_factory.mktemp("runs") / "text"
    train(folder, *TEXT_FLAGS, "--train_file", reviews, "--num_train_epochs", 4, "--clean_text")
    return folder


@pytest.fixture(scope="session")
def image_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "images"
    train(folder, *IMAGE_FLAGS, "--num_train_epochs", 3)
    return folder


@pytest.fixture
def any_gain_is_kept(monkeypatch):
    """For tests of what happens to a scale vector, whose few rows could never show a gain beyond chance."""
    monkeypatch.setattr(Trial, "is_clear_gain", lambda trial, **_: trial.fitted.loss < trial.uniform.loss)
