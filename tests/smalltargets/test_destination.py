"""Zips, interruptions and directories that are not ours."""

import shutil
import zipfile

import pytest

from smalltargets.prepare.tiles import Tiler

SMALL_TILES = "--tile", 128, "--overlap", 32


def test_zips_give_the_same_as_directories(visdrone_source, tmp_path, run, read_contents):
    run("prepare", "visdrone", visdrone_source, tmp_path / "a")
    for split in list(visdrone_source.iterdir()):
        shutil.make_archive(str(split), "zip", split)
    run("prepare", "visdrone", visdrone_source, tmp_path / "b")  # zips beside their unpacked copies
    for split in list(visdrone_source.glob("*/")):
        shutil.rmtree(split)
    nested = shutil.make_archive(str(tmp_path / "drive"), "zip", visdrone_source)
    run("prepare", "visdrone", nested, tmp_path / "c")
    assert read_contents(tmp_path / "a") == read_contents(tmp_path / "b") == read_contents(tmp_path / "c")


@pytest.mark.parametrize("kind", ["visdrone", "sirst"])
@pytest.mark.parametrize(
    "name", ["../../../../escape.txt", "..\\..\\..\\..\\escape.txt", "{}/escape.txt", "C:escape.txt"]
)
def test_zip_cannot_write_outside(tmp_path, get_failure, kind, name):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), "x")
    assert "outside" in get_failure("prepare", kind, tmp_path / "bad.zip", tmp_path / "deep/down/out")
    assert not list(tmp_path.rglob("*escape.txt"))


def test_truncated_and_overblown_zips(tmp_path, write_file, get_failure):
    with zipfile.ZipFile(big := tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", bytes(65 << 20))
    assert "times its size" in get_failure("prepare", "dota", big, tmp_path / "out")
    assert "complete" in get_failure("prepare", "dota", write_file("cut.zip", big.read_bytes()[:999]), tmp_path / "out")


def test_zip_member_without_a_name(tmp_path, write_file, get_failure):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("marker.txt", "x")
    path.write_bytes(path.read_bytes().replace(b"marker", b"\0arker"))
    assert "a.zip" in get_failure("prepare", "dota", path, tmp_path / "out")


def test_other_data_is_never_overwritten(dota_source, tmp_path, write_file, run, get_failure, read_contents):
    write_file("mine/data.yaml", "precious")
    assert "other files" in get_failure("prepare", "dota", dota_source, tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["data.yaml"]
    assert "inside" in get_failure("prepare", "dota", dota_source, dota_source / "out")

    run("prepare", "dota", dota_source, out := tmp_path / "out")
    before = read_contents(out)
    assert "tile=1024" in get_failure("prepare", "dota", dota_source, out, *SMALL_TILES)
    assert "source" in get_failure("prepare", "dota", dota_source / "val", out)
    assert read_contents(out) == before


def test_interrupted_run_resumes(dota_source, tmp_path, run, read_contents, monkeypatch):
    run("prepare", "dota", dota_source, tmp_path / "clean", *SMALL_TILES)
    out, write_tile = tmp_path / "out", Tiler._write_tile

    def interrupt(tiler, item, transaction, name, *rest):
        if name == "P2__128__96___0":
            raise KeyboardInterrupt
        write_tile(tiler, item, transaction, name, *rest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Tiler, "_write_tile", interrupt)
        run("prepare", "dota", dota_source, out, *SMALL_TILES, "--workers", 1)
    assert not (out / "data.yaml").exists()
    (out / "images/train/.P2.7.partial.jpg").write_bytes(b"half")
    with (out / ".smalltargets.jsonl").open("a") as journal:
        journal.write('\n{"job": "train/P')
    finished = (out / "images/train/P1__128__0___0.jpg").stat()
    run("prepare", "dota", dota_source, out, *SMALL_TILES)
    assert read_contents(out) == read_contents(tmp_path / "clean")
    assert (out / "images/train/P1__128__0___0.jpg").stat().st_ino == finished.st_ino


def test_rerun_follows_a_changed_source(dota_source, tmp_path, write_file, run, read_contents):
    run("prepare", "dota", dota_source, out := tmp_path / "out")
    write_file("source/train/labelTxt/P1.txt", "1 1 9 1 9 9 1 9 harbor 0")
    for file in ("images/P2.png", "labelTxt/P2.txt"):
        (dota_source / "train" / file).rename(dota_source / "val" / file)
    next((out / "images/val").iterdir()).unlink()
    write_file("out/notes.md", "the user's")
    for directory in ("out", "clean"):
        run("prepare", "dota", dota_source, tmp_path / directory)
    assert read_contents(out) == read_contents(tmp_path / "clean") | {"notes.md": b"the user's"}


@pytest.mark.parametrize("kind", ["visdrone", "dota"])
@pytest.mark.parametrize("keep", [0, 100, 5000])
def test_broken_image_is_named_and_the_run_resumes_once_it_is_repaired(
    request, tmp_path, write_file, create_image, run, get_failure, kind, keep
):
    source = request.getfixturevalue(f"{kind}_source")
    image = sorted(source.glob("*val/images/*"))[0]
    image.unlink()
    whole = write_file(image := image.with_suffix(".jpg"), create_image()).read_bytes()
    image.write_bytes(whole[:keep])
    assert image.name in get_failure("prepare", kind, source, tmp_path / "out")
    image.write_bytes(whole)
    assert "val" in run("prepare", kind, source, tmp_path / "out")["counts"]


def test_the_only_copy_of_an_image_is_deleted_only_on_request(
    visdrone_source, tmp_path, run, get_failure, read_contents
):
    run("prepare", "visdrone", visdrone_source, out := tmp_path / "out")
    assert all(path.stat().st_nlink == 1 for path in out.rglob("*.jpg"))
    before = read_contents(out)
    shutil.rmtree(visdrone_source / "VisDrone2019-DET-train")
    assert "16 images that the source no longer has" in get_failure("prepare", "visdrone", visdrone_source, out)
    assert read_contents(out) == before
    run("prepare", "visdrone", visdrone_source, out, "--overwrite")
    assert not list(out.glob("*/train/**/*.*"))


def test_files_that_are_not_prepared_are_reported(dota_source, tmp_path, write_file, create_image, run):
    write_file("source/test/part1/P9.png", create_image())
    write_file("source/train/previews/P1.jpg", create_image())
    write_file("source/train/instances.json", "{}")
    summary = run("prepare", "dota", dota_source, tmp_path / "out")
    assert summary["counts"]["test"]["images"] == 1
    assert summary["left_out"] == {"file in a format that is not read": 1, "file outside the image directory": 1}


def test_a_class_of_a_later_dota_version_can_be_added(dota_source, tmp_path, write_file, run):
    run("prepare", "dota", dota_source, tmp_path / "out")
    write_file("source/val/labelTxt/P3.txt", "1 1 9 1 9 9 1 9 container-crane 0")
    assert run("prepare", "dota", dota_source, tmp_path / "out")["objects_by_class"]["val"]["container-crane"] == 1
