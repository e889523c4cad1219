"""Flags and flag files, as people really type and save them."""

import argparse
import enum
import json
import shlex
import sys
from pathlib import Path

import pytest
from support import call, parse

import common


def test_a_flag_file_from_windows(recipe):
    text = "\ufeff# it's a comment\r\n\r\n--lr 0.5  # so's this\r\n\t--seed=3 \r\n"
    Path("flags.txt").write_bytes(f'{text}--out "C:\\my runs\\new #1\\"\r\n'.encode())
    args = parse(recipe, "@flags.txt")
    assert (args.lr, args.seed, args.out) == (0.5, 3, "C:\\my runs\\new #1\\")


@pytest.mark.parametrize("path", [r"C:\new\table", "C#/run", "O'Brien", "naïve"])
def test_an_unquoted_path_stays_as_typed(recipe, path):
    Path("flags.txt").write_text(f"--out {path}\n", encoding="utf-8")
    assert parse(recipe, "@flags.txt").out == path


def test_later_files_and_flags_override(recipe):
    Path("a.txt").write_text("--lr 1 --seed 1 --wd 1")
    Path("b.txt").write_text("--lr 2 --seed 2")
    args = parse(recipe, "@a.txt", "@b.txt", "--lr", 3)
    assert (args.wd, args.seed, args.lr) == (1, 2, 3)


def test_names_take_any_letter_case(recipe):
    dataset = "sine" if recipe == "std" else "cifar10"
    args = parse(recipe, "--dataset", dataset.upper(), "--optimizer", "aDaMw", "--device", "CPU")
    assert (args.dataset, args.optimizer.lower(), args.device) == (dataset, "adamw", "cpu")


def test_an_unreadable_flag_file_is_named(recipe, refusal):
    assert "missing.txt" in refusal(recipe, "@missing.txt")
    Path("wide.txt").write_text("--lr 1", encoding="utf-16")
    assert "UTF-8" in refusal(recipe, "@wide.txt")


@pytest.mark.parametrize(
    "flags",
    ["--lr -1", "--lr nan", "--lr inf", "--lr 0,1", "--batch_size 0", "--batch_size 1.5"]
    + ["--seed -1", "--stop_after 0", "--optimizer LBFGS", "--scheduler cosin", "--batchsize 8"],
)
def test_impossible_and_misspelt_values_are_refused_by_name(recipe, flags, refusal):
    assert flags.split()[0] in refusal(recipe, *flags.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "flags",
    ["--model resnet19", "--model wrn15_1", "--dataset cifar11", "--epochs 0", "--eval_only"]
    + ["--lr_decay_milestones 1,x", "--label_smoothing 2", "--image_size 0"],
)
def test_a_classifiers_flags_are_refused_by_name(classifier, flags, small, refusal):
    assert flags.split()[0] in refusal(classifier, *flags.split())
    assert not Path("runs").exists()


def test_cuda_without_a_gpu_is_refused(recipe, refusal):
    assert "no GPU" in refusal(recipe, "--device", "cuda")


def test_a_tag_stays_text(classifier, small, refusal):
    tag = '../@it\'s "é" #1 {x} %s \\'
    call(classifier, *small(classifier), "--log_tag", tag, "--stop_after", 1)
    (out,) = Path("runs").iterdir()
    assert "it_s_é_1" in out.name
    assert parse(classifier, f"@{out}/args.txt").log_tag == tag
    assert "--log_tag" in refusal(classifier, *small(classifier), "--log_tag", "a\n--lr=9")


def test_help_shows_groups_and_defaults(recipe, capsys):
    with pytest.raises(SystemExit, match="0"):
        call(recipe, "--help")
    text = capsys.readouterr().out
    assert all(f"\n{group}:\n" in text for group in ("data", "model", "training", "reports", "run"))
    assert "(auto)" in text and "(None)" not in text


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


@pytest.mark.parametrize(
    ("names", "options", "typed"),
    [
        ("--no_bias", {"action": "store_false", "dest": "bias"}, "--no_bias"),
        ("--quiet", {"action": "store_false"}, "--quiet"),
        ("--bias", {"action": argparse.BooleanOptionalAction, "default": True}, "--no-bias"),
        ("--big", {"action": "store_const", "const": 9, "dest": "size", "default": 1}, "--big"),
        ("-v", {"action": "count", "default": 0}, "-vv"),
        ("--drop-rate -d", {"type": float, "default": 0.1}, "-d -0.5"),
        ("--alpha", {"type": float, "dest": "mix"}, "--alpha 0"),
        ("--betas", {"type": float, "nargs": 2, "default": (0.9, 0.9)}, "--betas -1 2"),
        ("--names", {"nargs": "+"}, "--names 'a b' c,d #"),
        ("--sizes", {"type": int, "nargs": "*", "default": [3]}, "--sizes"),
        ("--ema", {"type": float, "nargs": "?", "const": 0.99}, "--ema"),
        ("--tag", {"action": "append", "default": ["x"]}, "--tag a --tag=-b"),
        ("--more", {"action": "extend", "nargs": "+"}, "--more a b --more c"),
        ("--extra", {"type": json.loads}, """--extra '{"a": [1, true]}'"""),
        ("--colour", {"type": Colour, "default": Colour.RED}, "--colour blue"),
        ("--untyped", {"default": 3}, "--untyped 4"),
        ("--empty", {"default": "x"}, "--empty ''"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_ordinary_flag_survives_args_txt(names, options, typed, monkeypatch):
    def read(*words):
        parser = common.FlagParser("A recipe.", named_after="", free="")
        parser.add_argument(*names.split(), **options)
        monkeypatch.setattr(sys, "argv", ["recipe", *words])
        args = parser.parse()
        Path("args.txt").write_text("\n".join(parser.settings(args).values()))
        return args

    left_out = read()
    assert read("@args.txt") == left_out
    given = read(*shlex.split(typed))
    assert read("@args.txt") == given != left_out
