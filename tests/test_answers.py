"""From a checkpoint to answers: predictions.csv, per_class, and scoring or labelling any folder."""

import shutil
from pathlib import Path

import pytest
from support import ROOT, call, launch, predictions, result, rows, write_images


@pytest.fixture
def score(classifier, unbroken):
    return ["--eval_only", "--weights", unbroken(classifier) / "last.pt"]


def test_the_rows_and_the_classes_agree_with_top1(classifier, unbroken, photos):
    table, found = predictions(unbroken(classifier)), result(unbroken(classifier))
    assert list(table[0]) == ["path", "label", "guess", "confidence"]
    assert [row["path"] for row in table] == sorted(map(str, photos.glob("val/*/*")))
    assert all(row["label"] == Path(row["path"]).parent.name for row in table)
    assert all(1 / 3 <= float(row["confidence"]) + 1e-4 <= 1.0001 for row in table)
    right = [row["label"] for row in table if row["label"] == row["guess"]]
    assert found["top1"] == pytest.approx(100 * len(right) / 101)
    assert found["per_class"] == {
        name: {"count": count, "top1": pytest.approx(100 * right.count(name) / count)}
        for name, count in {"ant": 34, "bee": 34, "cat": 33}.items()
    }
    weakest = min(found["per_class"], key=lambda name: found["per_class"][name]["top1"])
    assert f"weakest classes: {weakest} " in (unbroken(classifier) / "log.txt").read_text()


def test_a_checkpoint_alone_gives_the_same_rows_on_any_ranks(classifier, score, unbroken):
    call(classifier, *score, "--out", "one")
    launch(classifier, *score, "--out", "three", ranks=3)
    expected = predictions(unbroken(classifier))
    for out in ("one", "three"):
        for row, logged in zip(predictions(out), expected, strict=True):
            confidence = pytest.approx(float(logged["confidence"]), abs=2e-4)
            assert row | {"confidence": float(row["confidence"])} == logged | {
                "confidence": confidence
            }


def test_a_checkpoint_of_format_1_is_enough():
    stored = ROOT / "tests/format1/muon"
    call("scratch", "--eval_only", "--weights", stored / "best.pt", "--out", "run")
    assert result("run")["top1"] == rows(stored, "eval")[0]["top1"]


def test_a_folder_with_some_of_the_classes_is_scored_whole(classifier, score):
    write_images("new", {"cat": 7}, seed=4)
    launch(classifier, *score, "--dataset", "new", "--out", "run")
    assert [row["label"] for row in predictions("run")] == ["cat"] * 7
    assert result("run")["per_class"]["ant"] == {"count": 0, "top1": None}


def test_loose_images_are_labelled_with_no_score(classifier, score, photos, unbroken):
    shutil.copytree(photos / "val/bee", "loose")
    shutil.copytree(photos / "val/cat", "loose/more")
    launch(classifier, *score, "--dataset", "loose", "--out", "run")
    logged = [row["guess"] for row in predictions(unbroken(classifier)) if row["label"] != "ant"]
    assert [(row["label"], row["guess"]) for row in predictions("run")] == [("", g) for g in logged]
    assert not {"top1", "loss", "per_class"} & result("run").keys()


def test_an_empty_folder_is_refused(classifier, score, refusal):
    Path("empty").mkdir()
    assert "no images" in refusal(classifier, *score, "--dataset", "empty")


def test_names_stay_text_in_a_spreadsheet(classifier, small):
    write_images("set", {"=1+1": 10, 'é, "so"': 10})
    call(classifier, *small(classifier), "--dataset", "set", "--out", "run")
    assert Path("run/predictions.csv").read_bytes().startswith("\ufeffpath,".encode())
    assert [row["label"] for row in predictions("run")] == ["'=1+1", 'é, "so"']
    assert {row["guess"] for row in predictions("run")} <= {"'=1+1", 'é, "so"'}
