"""Each recipe under torchrun on two CPU ranks: train, stop in mid-epoch, continue."""

from pathlib import Path

import pytest
from support import assert_same_bits, checkpoint, launch, result, rows

pytestmark = pytest.mark.smoke


def test_a_run_leaves_the_documented_directory(recipe, unbroken):
    out = unbroken(recipe)
    files = {"args.txt", "code", "log.txt", "metrics.jsonl", "last.pt", "best.pt", "result.json"}
    if recipe != "std":
        files.add("predictions.csv")
    assert {path.name for path in out.glob("[!.]*")} == files
    assert {path.name for path in (out / "code").iterdir()} == {f"train_{recipe}.py", "common.py"}
    assert [row["step"] for row in rows(out, "train")] == [3, 4, 6, 8, 9, 12]
    evaluations = rows(out, "eval")
    assert [row["step"] for row in evaluations] == [4, 8, 12]
    assert result(out)["loss"] == evaluations[-1]["loss"]
    assert result(out)["best"]["step"] == checkpoint(out, "best.pt")["step"]
    assert not any(key.startswith(("module.", "_orig_mod.")) for key in checkpoint(out)["model"])


def test_stopping_in_mid_epoch_and_continuing_gives_the_same_bits(recipe, small, unbroken):
    output = launch(recipe, *small(recipe), "--stop_after", 5, cold=recipe == "scratch")
    assert output.count("run the same command again") == 1
    (out,) = Path("runs").iterdir()
    assert checkpoint(out)["step"] == 5
    assert not (out / "result.json").exists()
    launch(recipe, *small(recipe))
    assert_same_bits(out, unbroken(recipe))
