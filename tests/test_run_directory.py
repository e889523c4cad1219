"""Finding, repeating, extending and refusing runs."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    assert_same_bits,
    call,
    checkpoint,
    contents,
    launch,
    result,
    rows,
    write_images,
)


def test_args_txt_repeats_the_run(recipe, small):
    call(recipe, *small(recipe), "--out", "first", "--seed", 3)
    reports = ["-p", 3, "--eval_every", 4 if recipe == "std" else 1, "--device", "cpu"]
    call(recipe, "@first/args.txt", *reports, "--out", "second")
    assert_same_bits("first", "second")


def test_a_finished_run_prints_its_result_and_stays_as_it_is(recipe, small, capsys):
    call(recipe, *small(recipe), "--out", "run", "--stop_after", 12)
    saved = contents("run")
    call(recipe, *small(recipe), "--out", "run")
    assert "already finished: step 12" in capsys.readouterr().out
    assert contents("run") == saved


def test_the_default_directory_is_reused_only_if_unfinished_and_alike(small):
    for flags, count in [(["--stop_after", 1], 1), (["--seed", 1], 2), ([], 2), ([], 3)]:
        call("std", *small("std"), *flags)
        assert len(list(Path("runs").iterdir())) == count


def test_other_settings_are_refused_by_name(recipe, small, refusal):
    call(recipe, *small(recipe), "--out", "run", "--stop_after", 1, "--lr", 0.01)
    saved = contents("run")
    message = refusal(recipe, *small(recipe), "--out", "run", "--lr", 0.5, "--seed", 7)
    assert "--lr is 0.01 there and 0.5 here; --seed is 0 there and 7 here" in message
    assert contents("run") == saved


def test_other_classes_and_counts_are_refused_by_name(classifier, small, photos, refusal):
    shutil.copytree(photos / "train", "set")
    flags = [*small(classifier), "--dataset", "set", "--out", "run"]
    call(classifier, *flags, "--stop_after", 1)
    write_images("set", {"dog": 10})
    message = refusal(classifier, *flags)
    assert "['dog'] here" in message and "examples is (54, 6) there and (63, 7) here" in message


def test_a_folder_of_the_users_own_files_is_left_alone(recipe, small, refusal):
    Path("mine").mkdir()
    Path("mine/log.txt").write_text("precious")
    assert "not a run's" in refusal(recipe, *small(recipe), "--out", "mine")
    assert [path.name for path in Path("mine").iterdir()] == ["log.txt"]
    assert Path("mine/log.txt").read_text() == "precious"


class RunsCode:
    def __reduce__(self):
        return open, ("code ran", "w")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: torch.save({"model": RunsCode()}, path), "holds a pickled"),
        (lambda path: torch.save({"epoch": 3}, path), "is not a checkpoint of these recipes"),
        (lambda path: torch.save(checkpoint("run") | {"format": 3}, path), "has format 3"),
        (lambda path: torch.save(checkpoint("run") | {"settings": {}}, path), "belongs to another"),
        (Path.unlink, "is missing"),
    ],
    ids=["truncated", "empty", "code", "foreign", "newer", "another run's", "deleted"],
)
def test_a_bad_checkpoint_never_means_a_fresh_start(recipe, damage, cause, small, refusal):
    call(recipe, *small(recipe), "--out", "run", "--stop_after", 5)
    damage(Path("run/last.pt"))
    saved = contents("run")
    assert f"last.pt {cause}" in refusal(recipe, *small(recipe), "--out", "run")
    assert contents("run") == saved
    assert not Path("code ran").exists()


def test_best_can_stand_in_for_a_lost_last(small):
    call("std", *small("std"), "--out", "unbroken")
    call("std", *small("std"), "--out", "run", "--stop_after", 7)
    shutil.copy("run/best.pt", "run/last.pt")
    call("std", *small("std"), "--out", "run")
    assert_same_bits("run", "unbroken")


def test_resume_trains_longer_with_the_new_flags(classifier, small, unbroken, refusal):
    flags = [*small(classifier), "--resume", unbroken(classifier) / "last.pt"]
    call(classifier, *flags, "--epochs", 4, "--out", "longer")
    assert [row["step"] for row in rows("longer", "train")] == [15, 16]
    call(classifier, *flags, "--epochs", 4, "--wd", 0.5, "--out", "decayed")
    assert result("decayed")["loss"] != result("longer")["loss"]
    assert "raise --epochs" in refusal(classifier, *flags, "--epochs", 2)
    assert "--optimizer is" in refusal(classifier, *flags, "--optimizer", "adamw")


def test_weights_are_evaluated_before_training(classifier, small, unbroken):
    trained = unbroken(classifier)
    weights = checkpoint(trained)["model"]
    torch.save({f"module.{key}": value for key, value in weights.items()}, "plain.pt")
    call(classifier, *small(classifier), "--weights", "plain.pt", "--out", "run", "--stop_after", 1)
    assert rows("run")[0]["step"] == 0
    assert rows("run")[0]["loss"] == pytest.approx(result(trained)["loss"], rel=1e-5)
    Path("plain.pt").unlink()  # the run has its own checkpoint now
    call(classifier, *small(classifier), "--weights", "plain.pt", "--out", "run")
    assert result("run")["step"] == 12


def test_weights_that_do_not_fit_are_refused(classifier, small, unbroken, refusal):
    flags = [*small(classifier), "--weights", unbroken(classifier) / "last.pt"]
    other_model = ["--width", 48] if classifier == "scratch" else ["--model", "resnet18"]
    assert "do not fit" in refusal(classifier, *flags, *other_model)
    assert "none.pt" in refusal(classifier, *flags, "--weights", "none.pt")
    write_images("set", {"ant": 9, "bee": 9, "dog": 9})
    message = refusal(classifier, *flags, "--dataset", "set", "--eval_only")
    assert "the training set lacks: ['dog']" in message


def test_keep_every(small):
    flags = ["--epochs", 5, "--keep_every", 2, "--eval_every", 5, "--out", "run"]
    call("scratch", *small("scratch"), *flags)
    kept = {path.name: checkpoint("run", path.name)["step"] for path in Path("run").glob("epoch*")}
    assert kept == {"epoch_2.pt": 8, "epoch_4.pt": 16}


def test_keep_best_deletes_only_its_own_files(small):
    flags = [*small("amp"), "--epochs", 5, "--keep_best", 2, "--out", "run"]
    call("amp", *flags, "--stop_after", 9)
    Path("run/best_00.00_step1.pt").write_text("the user's")
    call("amp", *flags)
    best = sorted(rows("run", "eval"), key=lambda row: (-row["top1"], row["loss"]))[:2]
    names = {f"best_{row['top1']:.2f}_step{row['step']}.pt" for row in best}
    assert {path.name for path in Path("run").glob("best_*")} == names | {"best_00.00_step1.pt"}


def test_edited_code_continues_a_run_only_when_told_to(small, tmp_path):
    script = Path(shutil.copy(ROOT / "train_std.py", tmp_path / "mine.py"))
    first = script.read_text()
    launch(str(script), *small("std"), "--stop_after", 1, ranks=1)
    (old,) = Path("runs").iterdir()
    script.write_text(first.replace("nn.ReLU", "nn.SiLU"))
    assert f"add --out {old}" in launch(str(script), *small("std"), ranks=1)
    assert checkpoint(old)["step"] == 1
    launch(str(script), *small("std"), "--out", old, ranks=1)
    assert {path.read_text() for path in old.glob("code/mine*.py")} == {first, script.read_text()}


def test_an_edited_module_beside_the_recipe_counts_too(small, tmp_path):
    script = Path(shutil.copy(ROOT / "train_std.py", tmp_path / "mine.py"))
    patch = f"sys.path.insert(0, {str(tmp_path)!r}); import layers"
    for width, runs in [(1, 1), (1, 1), (22, 2)]:
        Path("layers.py").write_text(f"WIDTH = {width}")
        launch(str(script), *small("std"), "--stop_after", 1, patch=patch, ranks=1)
        assert len(list(Path("runs").iterdir())) == runs


def test_a_flag_that_is_left_out_takes_the_stored_value(recipe, small):
    flags = [*small(recipe), "--seed", 3, "--lr", 0.01]
    call(recipe, *flags, "--out", "unbroken")
    call(recipe, *flags, "--out", "resumed", "--stop_after", 5)
    reports = ["-p", 3, "--eval_every", 4 if recipe == "std" else 1, "--device", "cpu"]
    call(recipe, *reports, "--out", "resumed")
    assert_same_bits("unbroken", "resumed")


def test_tensorboard_gets_the_curves(small):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    call("std", *small("std"), "--out", "run", "--tensorboard", "--stop_after", 5)
    call("std", *small("std"), "--out", "run", "--tensorboard")
    points = events.EventAccumulator("run/tensorboard").Reload().Scalars("eval/loss")
    expected = {row["step"]: row["loss"] for row in rows("run", "eval")}
    assert {point.step: point.value for point in points} == pytest.approx(expected)


def test_a_missing_tensorboard_is_named(small, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in refusal("std", *small("std"), "--tensorboard")


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_line_is_live_only_on_a_terminal(terminal, small, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    call("scratch", *small("scratch"), "--out", "run")
    output = capsys.readouterr().out
    assert output.count("images/s") == 6
    assert ("left\n" in output, "\r" in output) == (not terminal, terminal)
    assert "\033" not in Path("run/log.txt").read_text()
