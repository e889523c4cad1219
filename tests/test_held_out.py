"""No image that a checkpoint trained on is scored as held out, whatever happens to the folder."""

import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, call, checkpoint, launch, predictions, result, rows, write_images

import common

COUNTS = {"ant": 20, "bee": 20, "cat": 20}


def scored(out):
    return {Path(row["path"]).read_bytes() for row in predictions(out)}


def images(folder):
    return {path.read_bytes() for path in Path(folder).rglob("*.png")}


@pytest.fixture
def flags(classifier, small):
    """The batch size divides the 54 training images, so that one epoch trains on them all."""
    return [*small(classifier), "--dataset", "set", "--epochs", 1, "--batch_size", 18]


@pytest.mark.parametrize("use", ["--resume", "--weights", "--eval_only --weights"])
def test_a_changed_folder_does_not_leak(classifier, use, flags):
    write_images("set", COUNTS)
    call(classifier, *flags, "--out", "first")
    trained = images("set") - scored("first")
    Path("set").rename("moved")
    Path("moved/ant/000.png").unlink()
    Path("moved/bee/001.png").rename("moved/bee/renamed.png")
    write_images("moved/cat", {"new": 3}, seed=5)
    again = [*use.split(), "first/last.pt", "--dataset", "moved", "--epochs", 2, "--out", "second"]
    call(classifier, *flags, *again)
    assert len(scored("second")) >= 5 and not scored("second") & trained


def test_what_earlier_runs_trained_on_is_remembered(classifier, flags, photos):
    write_images("set", COUNTS, seed=7)
    call(classifier, *flags, "--out", "first")
    call(classifier, *flags, "--weights", "first/last.pt", "--dataset", photos, "--out", "second")
    call(classifier, *flags, "--weights", "second/last.pt", "--eval_only", "--out", "third")
    assert scored("third") == scored("first")


def test_a_copied_folder_gives_the_logged_figure_and_a_new_one_is_whole(classifier, flags):
    write_images("set", COUNTS)
    for path in list(Path("set/ant").iterdir()):  # so every held-out ant has a twin
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    launch(classifier, *flags, "--out", "first")
    shutil.copytree("set", "copy")
    write_images("new", COUNTS, seed=3)  # the same names
    for folder in ("copy", "new"):
        score = ["--eval_only", "--weights", "first/last.pt", "--dataset", folder]
        call(classifier, *score, "--out", f"{folder}_run")
    assert scored("copy_run") == scored("first")
    assert result("copy_run")["loss"] == pytest.approx(result("first")["loss"], rel=1e-4)
    assert result("new_run")["count"] == 60


def test_a_folder_that_was_all_trained_on_is_refused(classifier, flags, photos, unbroken, refusal):
    shutil.copytree(photos / "train", "set")
    message = refusal(classifier, *flags, "--weights", unbroken(classifier) / "last.pt")
    assert "may have trained on" in message and "val/" in message


@pytest.fixture
def format_1():
    """A run that 09ef280 stopped, pointed at a folder like the one that it had."""
    write_images("set", COUNTS)
    shutil.copytree(ROOT / "tests/format1/held_out", "old")
    stored = checkpoint("old")
    was, now = stored["settings"]["--dataset"], f"--dataset={Path('set').absolute()}"
    stored["settings"]["--dataset"] = now
    torch.save(stored, "old/last.pt")
    Path("old/args.txt").write_text(Path("old/args.txt").read_text().replace(was, now))


def test_format_1_keeps_its_split_while_the_counts_match(format_1):
    call("scratch", "@old/args.txt", "--out", "old")
    assert rows("old", "eval")[-1]["loss"] == pytest.approx(0.7139, rel=0.01)
    assert len(checkpoint("old")["trained"]) == 54


@pytest.mark.parametrize("use", ["--resume", "--weights", "--eval_only --weights"])
@pytest.mark.parametrize("place", [shutil.move, shutil.copytree])
def test_format_1_refuses_a_changed_folder(use, place, format_1, refusal):
    place("set", "changed")
    Path("changed/ant/000.png").unlink()
    assert "in val/" in refusal("scratch", *use.split(), "old/last.pt", "--dataset", "changed")


def test_format_1_scores_a_new_folder_whole(format_1):
    write_images("new", COUNTS, seed=3)
    call("scratch", "--eval_only", "--weights", "old/last.pt", "--dataset", "new", "--out", "run")
    assert result("run")["count"] == 60


def test_a_stop_in_the_first_epoch_knows_what_every_rank_has_trained_on(small):
    write_images("set", COUNTS)
    flags = [*small("amp"), "--dataset", "set", "--batch_size", 8, "--workers", 1]
    launch("amp", *flags, "--stop_after", 2, "--out", "first")
    trained = set(checkpoint("first")["trained"].tolist())
    assert len(trained) == 16
    score = ["--eval_only", "--weights", "first/last.pt", "--dataset", "set"]
    call("amp", *score, "--out", "own")
    assert result("own")["count"] == 6

    for path in list(Path("set").rglob("*.png")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    call("amp", *score, "--out", "renamed")
    unseen = {common.fingerprint(row["path"]) for row in predictions("renamed")}
    assert len(unseen) == 60 - 16 and not unseen & trained
