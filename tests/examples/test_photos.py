import numpy as np
import pytest
from PIL import Image

from tests.support.scripts import ROOT, run_python

PHOTOS = ROOT / "examples/photos.py"
NOISE = np.random.default_rng(0).integers(256, size=(30, 50, 4), dtype=np.uint8)
RGB, GREY = NOISE[..., :3], NOISE[..., 0]


def sharpened(pixels):
    pixels = np.atleast_3d(pixels).astype(float)
    padded = np.pad(pixels, ((2, 2), (2, 2), (0, 0)), mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), axis=(0, 1))
    return (2 * pixels - windows.mean(axis=(-2, -1))).round().clip(0, 255)


def pixels_of(path, mode=None):
    with Image.open(path) as image:
        return np.atleast_3d(np.array(image.convert(mode) if mode else image))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def album(tmp_path):
    folder = tmp_path / "album"
    folder.mkdir()
    Image.fromarray(RGB).save(folder / "cat.png")
    return folder


def test_the_bundled_photographs_equal_a_plain_loops(tmp_path):
    done = run_python(PHOTOS, "--compare", cwd=tmp_path)
    assert "outputs are equal" in done.stdout
    assert "skipped" not in done.stderr
    results = [pixels_of(path) for path in (tmp_path / "filtered").iterdir()]
    assert len({result.shape for result in results}) > 5


def test_a_folder_of_every_kind_of_file(album, tmp_path):
    Image.fromarray(RGB[::-1]).save(album / "cat.jpg")
    Image.fromarray(GREY).save(album / "grey.png")
    Image.fromarray(NOISE).save(album / "alpha.png")
    Image.fromarray(NOISE[..., :2]).save(album / "grey-alpha.png")
    Image.fromarray(RGB).quantize(16).save(album / "palette.gif")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(album / "deep.png")
    Image.fromarray(RGB[:1, :1]).save(album / "dot.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: a quarter turn clockwise
    Image.fromarray(RGB).save(album / "turned.png", exif=exif)
    (album / "notes.txt").write_text("no picture")
    (album / "cut.png").write_bytes((album / "cat.png").read_bytes()[:2000])
    (album / "folder").mkdir()
    before, out = contents(album), tmp_path / "new/out"

    done = run_python(PHOTOS, album, "--out", out)

    right = {
        "cat.png": sharpened(RGB),
        "cat.jpg": sharpened(pixels_of(album / "cat.jpg")),
        "grey.png": sharpened(GREY),
        "alpha.png": np.dstack([sharpened(RGB), NOISE[..., 3]]),
        "grey-alpha.png": np.dstack([sharpened(GREY), NOISE[..., 1]]),
        "palette.gif": sharpened(pixels_of(album / "palette.gif", "RGB")),
        "deep.png": sharpened(GREY),
        "dot.png": RGB[:1, :1],
        "turned.png": sharpened(np.rot90(RGB, -1)),
    }
    assert set(contents(out)) == {f"{name}.png" for name in right}
    for name, pixels in right.items():
        np.testing.assert_array_equal(pixels_of(out / f"{name}.png"), pixels, err_msg=name)
    assert "skipped notes.txt" in done.stderr
    assert "skipped cut.png" in done.stderr
    assert contents(album) == before


def test_a_second_run_makes_only_what_is_missing_old_or_cut_short(album, tmp_path):
    for name in ("edited", "deleted", "cut"):
        Image.fromarray(RGB).save(album / f"{name}.png")
    out = tmp_path / "out"
    run_python(PHOTOS, album, "--out", out)
    Image.fromarray(RGB[::-1]).save(album / "edited.png")
    (out / "deleted.png.png").unlink()
    (out / "cut.png.png").write_bytes((out / "cut.png.png").read_bytes()[:2000])
    kept = (out / "cat.png.png").stat().st_mtime_ns

    assert "Wrote 3 of 4" in run_python(PHOTOS, album, "--out", out).stdout

    assert (out / "cat.png.png").stat().st_mtime_ns == kept
    for source in album.iterdir():
        np.testing.assert_array_equal(pixels_of(out / f"{source.name}.png"), sharpened(pixels_of(source)))


def test_an_output_that_cannot_be_written_stops_the_run(album, tmp_path):
    (tmp_path / "out/cat.png.png").mkdir(parents=True)
    assert "Stopped" in run_python(PHOTOS, album, "--out", tmp_path / "out", status=1).stderr


def test_a_missing_or_empty_folder_is_an_error(tmp_path):
    assert "is not a folder" in run_python(PHOTOS, "absent", cwd=tmp_path, status=1).stderr
    assert "has no files" in run_python(PHOTOS, tmp_path, cwd=tmp_path, status=1).stderr
    assert not list(tmp_path.iterdir())


def test_inputs_are_never_overwritten(album, tmp_path):
    before = contents(album)
    (tmp_path / "cat.png.png").symlink_to(album / "cat.png")
    for out in (album, tmp_path):
        assert "part of the input" in run_python(PHOTOS, album, "--out", out, status=1).stderr
    assert contents(album) == before
