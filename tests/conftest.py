import functools
import os
import socket

import pytest
import torch
from support import call, launch, small_flags, write_images

GPUS = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))


def pytest_configure():
    # As torchrun does for its ranks: on a busy machine, threads that spin-wait slow a test tenfold.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    """Only the tests that are marked see a GPU. The rest run as they do in CI."""
    needs_gpu = item.get_closest_marker("gpu")
    os.environ["CUDA_VISIBLE_DEVICES"] = GPUS if needs_gpu else ""
    if needs_gpu and not torch.cuda.device_count():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def isolation(tmp_path, monkeypatch):
    """Work in an empty folder, and undo what a recipe called in this process changes."""
    monkeypatch.chdir(tmp_path)
    yield
    socket.setdefaulttimeout(None)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes: 60 training images, and 101 to evaluate."""
    root = tmp_path_factory.mktemp("photos")
    write_images(root / "train", {"ant": 20, "bee": 20, "cat": 20})
    write_images(root / "val", {"ant": 34, "bee": 34, "cat": 33}, seed=1)
    return root


@pytest.fixture(params=["scratch", "amp", "std"])
def recipe(request):
    return request.param


@pytest.fixture(params=["scratch", "amp"])
def classifier(request):
    return request.param


@pytest.fixture
def small(photos):
    return functools.partial(small_flags, photos=photos)


@pytest.fixture(scope="session")
def unbroken(photos, tmp_path_factory):
    """Return the directory of a small run that nothing disturbed. Each is launched only once."""

    @functools.cache
    def directory(recipe, ranks=2):
        out = tmp_path_factory.mktemp(f"{recipe}_on_{ranks}")
        launch(recipe, *small_flags(recipe, photos), "--out", out, ranks=ranks)
        return out

    return directory


@pytest.fixture
def refusal(capsys):
    """Call a recipe that must fail with one message and no traceback, and return the message."""

    def message(recipe, *flags):
        with pytest.raises(SystemExit) as stop:
            call(recipe, *flags)
        error = capsys.readouterr().err
        assert stop.value.code == 1
        assert error.startswith("error: ") and "Traceback" not in error, error
        return error

    return message
