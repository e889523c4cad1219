"""Each diff in docs/first-changes.md applies, changes the run, and keeps the exact resume."""

import re
from pathlib import Path

import pytest
from support import ROOT, assert_same_bits, launch, rows

PAGE = (ROOT / "docs/first-changes.md").read_text(encoding="utf-8")
CHANGES = re.findall(r"## (.*?)\n.*?```diff\n--- train_(\w+).py\n(.*?)```", PAGE, re.DOTALL)


def apply(diff, source):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(row[1:] for row in lines if row[0] != sign) for sign in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    return source


@pytest.mark.parametrize(("title", "recipe", "diff"), CHANGES, ids=[c[0] for c in CHANGES])
def test_a_first_change_trains_stops_and_resumes(title, recipe, diff, small, unbroken):
    copy = Path("mine.py").absolute()
    copy.write_text(apply(diff, (ROOT / f"train_{recipe}.py").read_text()))
    launch(str(copy), *small(recipe), "--out", "unbroken")
    for _ in range(2):
        launch(str(copy), *small(recipe), "--out", "resumed", "--stop_after", 7)
    assert_same_bits("unbroken", "resumed")
    assert rows("unbroken") != rows(unbroken(recipe))
