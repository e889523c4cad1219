"""Each recipe stands alone, and what the recipes repeat stays the same in all of them."""

import ast
import collections
import shutil
import subprocess

from support import ROOT, TIMEOUT, command, result

# Each recipe has its own version of these. Any other name that two of them define is a copy.
PARTICULAR = {
    *("main", "evaluate", "wrap_in_ddp", "choose_precision", "build_model", "prepare_model"),
    *("build_optimizer", "set_learning_rate", "parse_flags", "fill_in_recipe", "list_data"),
    *("DATASETS", "DOWNLOADS", "OPTIMIZERS"),
}


def test_the_copies_are_in_step():
    versions = collections.defaultdict(list)
    for path in ROOT.glob("train_*.py"):
        source = path.read_text()
        for node in ast.parse(source).body:
            name = node.targets[0].id if isinstance(node, ast.Assign) else getattr(node, "name", "")
            if name and name not in PARTICULAR:
                versions[name].append(ast.get_source_segment(source, node))
    assert len(versions["join_ranks"]) == 3 and len(versions["open_image"]) == 2
    assert [name for name, copies in versions.items() if len(set(copies)) > 1] == []


def test_a_recipe_runs_with_common_alone_under_any_name(recipe, small):
    shutil.copy(ROOT / f"train_{recipe}.py", "my lesson.py")
    shutil.copy(ROOT / "common.py", ".")
    words = command("my lesson.py", *small(recipe), "--out", "run")
    subprocess.run(words, check=True, timeout=TIMEOUT)
    assert result("run")["step"] == 12
