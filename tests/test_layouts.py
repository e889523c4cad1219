"""Folders as people download them give the clean result, or a message with the cause."""

import importlib
import unicodedata
from pathlib import Path

import pytest
from support import call, one_rank, write_images

import common


@pytest.fixture
def listing(classifier):
    def list_folder(*folders):
        write_images("set", dict.fromkeys(folders, 10), size=2)
        module = importlib.import_module(f"train_{classifier}")
        with one_rank():
            return module.list_folder(Path("set"), {}, eval_only=False)

    return list_folder


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", ["seg_pred/seg_pred"]),
        ("Training", "Testing", []),
        ("archive/train", "archive/val", []),
        ("dataset/training_set", "dataset/test_set", ["dataset/single_prediction"]),
        ("train/images", "Validation/images", ["test"]),
        ("train2017", "test2017", ["val2017"]),
    ],
)
def test_splits_are_found(listing, train, test, others):
    found = listing(*(f"{split}/{name}" for split in (train, test) for name in "ab"), *others)
    assert (found.classes, len(found.train), len(found.test)) == (["a", "b"], 20, 20)
    assert found.test[0][0] == f"set/{test}/a/000.png"


def test_a_class_is_the_same_in_any_case_and_with_accents_apart(listing):
    found = listing(
        f"train/{unicodedata.normalize('NFD', 'café')}", "train/Tea", "val/café", "val/tea"
    )
    assert {Path(path).parent.name: label for path, label in found.test} == {"café": 1, "tea": 0}


@pytest.mark.parametrize(
    "classes",
    ["bus train tram", "bus test train", "test_tube training_shoe", "bullet_train/old car", "A a"],
)
def test_classes_that_only_look_like_splits(listing, classes):
    assert listing(*classes.split()).classes == [name.split("/")[0] for name in classes.split()]


@pytest.mark.parametrize("flat", ["val", "val/images"])
def test_a_val_with_no_labels_is_not_used_and_a_line_says_so(listing, flat):
    found = listing("train/a/images", "train/b/images", flat)
    assert (len(found.train), len(found.test)) == (18, 2)
    assert f"set/{flat} is not used: it has no class folders" in found.summary()


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train test", "needs a folder for each"),
        ("train_images test_images", "needs a folder for each"),
        ("bus tram train/diesel train/steam", "splits or classes"),
        ("learn/a learn/b check/a check/b", "splits or classes"),
        ("cat/train cat/test dog/train dog/test", "splits or classes"),
        ("Train/a Train/b train/a train/b val/a", "splits or classes"),
    ],
)
def test_what_is_ambiguous_is_refused(listing, folders, cause):
    with pytest.raises(common.UserError, match=cause):
        listing(*folders.split())


def test_the_remedy_for_an_ambiguous_folder_works(listing):
    found = listing("train/bus", "train/tram", "train/train/diesel", "train/train/steam")
    assert found.classes == ["bus", "train", "tram"]


@pytest.mark.parametrize("target", ["..", "../b", "."])
def test_a_link_that_repeats_files_is_refused_by_name(listing, target):
    listing("a", "b")
    Path("set/a/link").symlink_to(target)
    with pytest.raises(common.UserError, match="link"):
        listing()


def test_the_banner_shows_the_first_classes(classifier, small, capsys):
    call(classifier, *small(classifier), "--stop_after", 1)
    assert "3 classes (ant, bee, cat), 60 training images, 101 from" in capsys.readouterr().out


def test_a_link_in_every_class_is_named(classifier, small, refusal):
    write_images("set", {"ant": 5, "bee": 5})
    for name in ("ant", "bee"):
        Path("set", name, "up").symlink_to("..")
    assert "ant/up leads back to" in refusal(classifier, *small(classifier), "--dataset", "set")


def test_an_empty_file_is_called_empty(classifier, small, refusal):
    write_images("set", {"ant": 10, "bee": 10})
    Path("set/ant/none.jpg").touch()
    assert "none.jpg: it is empty" in refusal(classifier, *small(classifier), "--dataset", "set")
