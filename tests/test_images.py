"""Image folders as people really have them, through both classifiers."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, call, checkpoint, launch, one_rank, result, write_images

import common

GREY = np.kron([[40, 90], [160, 220]], np.ones((8, 12))).astype(np.uint8)


@pytest.fixture
def module(classifier):
    return importlib.import_module(f"train_{classifier}")


@pytest.mark.parametrize(
    "variant", "RGB.jpg L.jpeg CMYK.jpg RGB.webp RGB.bmp P.png P.gif LA.png RGBA.png".split()
)
def test_formats_and_modes_decode_alike(module, variant):
    Image.fromarray(GREY).convert(variant.split(".")[0]).save(variant, quality=100, lossless=True)
    pixels = np.asarray(module.open_image(variant, 32))
    np.testing.assert_allclose(pixels, np.dstack([GREY] * 3), atol=2)


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff"])
def test_16_bit_images_are_scaled_and_not_clipped(module, name):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(name)
    np.testing.assert_array_equal(module.open_image(name, 32), np.dstack([GREY] * 3))


def test_transparent_pixels_are_white(module):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save("clear.png")
    assert np.asarray(module.open_image("clear.png", 4)).min() == 255


def test_an_untidy_folder_trains_to_the_same_bits(classifier, small, photos, tmp_path):
    root = tmp_path / ".hidden parent" / "mes données"
    shutil.copytree(photos / "train", root / "Train")
    shutil.copytree(photos / "val", root / "VALIDATION")
    for folder in (root, root / "Train", root / "Train/ant", root / "VALIDATION"):
        for stray in (".DS_Store", "Thumbs.db", "._0.png", "__MACOSX/a/0.png", "notes.txt"):
            (folder / stray).parent.mkdir(parents=True, exist_ok=True)
            (folder / stray).write_text("not an image")
        shutil.copytree(photos / "train/ant", folder / ".ipynb_checkpoints")
    for path in (root / "Train/ant").glob("0*.png"):
        exif = Image.Exif()
        exif[0x0112] = 6  # stored on its side
        sideways = Image.open(path).transpose(Image.Transpose.ROTATE_90).convert("RGBA")
        sideways.save(path.with_name(f"{path.stem} café.PNG"), exif=exif)
        path.unlink()
    (root / "Train/bee").rename(tmp_path / "elsewhere")
    (root / "Train/bee").mkdir()
    (root / "Train/bee/nested link").symlink_to(tmp_path / "elsewhere")
    (root / "Train/cat").rename(tmp_path / "cats")
    (root / "Train/cat").symlink_to(tmp_path / "cats")
    call(classifier, *small(classifier), "--out", "clean")
    call(classifier, *small(classifier), "--out", "untidy", "--dataset", root)
    assert_same_bits("clean", "untidy")


@pytest.mark.parametrize("size", [16, 72])
def test_mixed_sizes(classifier, size, small):
    write_images("set", {"ant": 8, "bee": 8})
    for index, shape in enumerate([(1, 1), (900, 7), (5, 300), (640, 480)]):
        Image.new("RGB", shape, "red").save(f"set/ant/odd{index}.jpg")
    call(classifier, *small(classifier), "--dataset", "set", "--image_size", size, "--out", "run")
    assert checkpoint("run")["examples"] == (17, 3)


def test_a_class_missing_from_validation_shifts_no_label(module, photos):
    write_images("val", {"cat": 2})
    assert [label for _, label in module.list_images(Path("val"), ["ant", "bee", "cat"])] == [2, 2]


def test_a_folder_with_no_split_holds_out_a_tenth_of_each_class(classifier, module, small, capsys):
    write_images("set", {"bus": 30, "car": 1, "train": 10})  # a class, and not a split
    call(classifier, *small(classifier), "--dataset", "set", "--out", "run")
    assert "37 training images, 4 held out" in capsys.readouterr().out
    assert (result("run")["count"], result("run")["top5"]) == (4, 100)
    files = module.list_images(Path("set"), checkpoint("run")["classes"])
    with one_rank():
        train, test, *_ = module.list_folder(Path("set"), {}, eval_only=False)
    assert sorted(train + test) == files
    assert [label for _, label in test] == [0, 0, 0, 2]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({}, "two or more classes"),
        ({"train/ant": 20}, "two or more classes: ['ant']"),
        ({"train/ant": 20, "train/bee": 0}, "no images: ['bee']"),
        ({"train/ant": 9, "train/bee": 9, "val/wasp": 1}, "training set lacks: ['wasp']"),
        ({"train/ant": 9, "train/bee": 9, "val/ant": 0}, "no images to evaluate"),
        ({"learn/ant": 9, "test/ant": 9}, "splits or classes?"),
    ],
)
def test_a_wrong_layout_is_explained(classifier, layout, cause, small, refusal):
    Path("set").mkdir()
    write_images("set", layout)
    assert cause in refusal(classifier, *small(classifier), "--dataset", "set")


def test_an_unreadable_image_is_named_from_any_rank_or_worker(classifier, small, photos):
    shutil.copytree(photos, "set")
    broken = Path("set/val/cat/032.png")  # the last file, which falls to rank 1 in train_scratch
    broken.write_bytes(broken.read_bytes()[:100])
    flags = [*small(classifier), "--dataset", "set", *["--workers", 1] * (classifier == "amp")]
    summary = launch(classifier, *flags, succeeds=False).partition("Root Cause")[2]
    assert f"error: cannot read {broken.absolute()}" in summary
    assert "Traceback" not in summary


def test_an_image_past_the_pixel_limit_is_named(classifier, small, photos, refusal):
    shutil.copytree(photos, "set")
    Image.new("1", (14000, 14000)).save("set/val/ant/huge.png")
    message = refusal(classifier, *small(classifier), "--dataset", "set")
    assert "huge.png" in message and "exceeds limit" in message


def test_a_set_too_large_to_hold_points_to_train_amp(refusal):
    for name in ("ant", "bee"):
        Path("set", name).mkdir(parents=True)
        for index in range(5200):
            Path("set", name, f"{index}.jpg").touch()  # refused before any is opened
    assert "train_amp.py" in refusal("scratch", "--dataset", "set", "--image_size", 512)


def noisy_jpeg(name, **options):
    pixels = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(name, **options)
    return Path(name).read_bytes()


def test_a_bad_exif_tag_does_not_stop_the_rotation(module):
    rotation, text_for_a_number = b"\1\x12\0\3\0\0\0\1\0\6\0\0", b"\1\x1a\0\2\0\0\0\00372\0\0"
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + rotation + text_for_a_number + bytes(4)
    noisy_jpeg("phone.jpg", exif=exif)
    assert module.open_image("phone.jpg", 99).size == (64, 96)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("size", [16, 99])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(module, progressive, size):
    data = noisy_jpeg("whole.jpg", progressive=progressive)
    Path("unmarked.jpg").write_bytes(data[:-2])
    np.testing.assert_array_equal(
        *(module.open_image(f"{n}.jpg", size) for n in ("whole", "unmarked"))
    )
    Path("half.jpg").write_bytes(data[: len(data) // 2])
    with pytest.raises(common.UserError, match="half.jpg.*truncated"):
        module.open_image("half.jpg", size)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("float.tif", np.float32(GREY / 255)),
        ("twelve.png", GREY.astype(np.uint16) * 16),
        ("signed.tif", GREY.astype(np.int32) * 200 - 9000),
    ],
)
def test_levels_that_would_be_lost_are_refused(module, name, pixels):
    Image.fromarray(pixels).save(name)
    with pytest.raises(common.UserError, match="scale the whole set to 8"):
        module.open_image(name, 32)


def test_all_unreadable_files_are_named_at_once(classifier, small, photos, refusal):
    shutil.copytree(photos, "set")
    names = ["train/ant/empty.jpg", "train/cat/empty.jpg", "val/bee/empty.png"]
    for name in names:
        Path("set", name).touch()
    message = refusal(classifier, *small(classifier), "--dataset", "set")
    assert all(name in message for name in names)
