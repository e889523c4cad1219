"""The manual's commands and snippets run, at a small size, and the names in it exist."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from support import ROOT, call, checkpoint, parse, write_images

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES.remove(ROOT / "docs/changelog.md")  # it needs an older run, as in test_format1.py
PAGES.remove(ROOT / "docs/first-changes.md")  # test_first_changes.py has it


def blocks(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", "")
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def stand_ins(monkeypatch, tmp_path):
    """Provide the files that the manual assumes, and small local data in place of downloads."""
    write_images("my_photos", {"cat": 9, "dog": 9})
    shutil.copy("my_photos/cat/000.png", "photo.jpg")
    shutil.copytree("my_photos/dog", "new_photos")
    weights = Path("hub/checkpoints", Path(torchvision.models.ResNet18_Weights.DEFAULT.url).name)
    weights.parent.mkdir(parents=True)
    torch.save(torchvision.models.resnet18().state_dict(), weights)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    fashion = torch.randint(256, (600, 28, 28), dtype=torch.uint8), torch.arange(600) % 10
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "_check_exists", lambda _: True)
    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "_load_data", lambda _: fashion)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_commands_and_snippets_run(page, stand_ins, capsys):
    variables, ran = {}, 0
    for language, code in blocks(page):
        if language == "python":
            exec(code, variables)
        for recipe, line in re.findall(r"torchrun .* train_(\w+)(?:\.py)?([^'\n]*)", code):
            flags = shlex.split(re.sub(r"\S*cifar\S*|fashion_mnist", "my_photos", line), True)
            if language != "sh":  # a cluster's script
                parse(recipe, *flags)
                continue
            small = ["--episodes", 2] if recipe == "std" else ["--batch_size", 8]
            call(recipe, *flags, *small, "--stop_after", 1)
            assert re.search("stopped at step|result step", capsys.readouterr().out)
            ran += 1
    assert ran


def test_the_manuals_model_takes_one_edit(classifier, small, monkeypatch):
    (code,) = [code for _, code in blocks(ROOT / "docs/your-data.md") if "def build_model" in code]
    variables = {}
    exec(code, variables)
    monkeypatch.setattr(f"train_{classifier}.build_model", variables["build_model"])
    call(classifier, *small(classifier), "--out", "run")
    assert checkpoint("run")["model"]["5.weight"].shape == (3, 32)


def test_the_table_of_mistakes_names_real_code_and_tests():
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/test_*.py"))
    table = (ROOT / "docs/mistakes.md").read_text(encoding="utf-8")
    entries = re.findall(r"\| `(\w+)\.(\w+)` \| `(\w+)` \|", table)
    assert len(entries) == table.count("\n| ") - 1
    for module, name, test in entries:
        assert hasattr(importlib.import_module(module), name)
        assert f"def {test}(" in tests


def test_the_readmes_loop_is_the_recipes():
    (excerpt,) = [code for language, code in blocks(ROOT / "README.md") if language == "py"]
    source = iter((ROOT / "train_scratch.py").read_text(encoding="utf-8").splitlines())
    for line in excerpt.splitlines():
        assert line.strip() == "..." or f"    {line}" in source, line  # each after the last
