"""Tiny data sets in the published layouts."""

import json

import cv2
import numpy as np
import pytest

from smalltargets.cli import main


@pytest.fixture
def write_file(tmp_path):
    """Write text, bytes or an image under the test's directory."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            content = cv2.imencode(path.suffix, content)[1].tobytes()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def create_image():
    rng = np.random.default_rng(0)
    return lambda width=200, height=100: rng.integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.fixture
def run(capsys):
    """Run the command with --json and return what it printed."""

    def run(*args):
        capsys.readouterr()
        main([*map(str, args), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def get_failure(run):
    """Run a command that must fail, and return its message."""

    def get_failure(*args):
        with pytest.raises(SystemExit) as exit:
            run(*args)
        assert isinstance(exit.value.code, str)
        return exit.value.code

    return get_failure


@pytest.fixture
def read_contents():
    """The bytes of every file under a directory, except the journal."""
    return lambda directory: {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not path.name.startswith(".smalltargets.")
    }


@pytest.fixture
def visdrone_source(tmp_path, write_file, create_image):
    """Ten flights of two frames: eight in train and two in val. Each frame has a car and an ignored region."""
    for flight in range(10):
        directory = f"source/VisDrone2019-DET-{'train' if flight < 8 else 'val'}"
        for frame in range(2):
            name = f"{flight:07}_{frame:05}_d_0000001"
            write_file(f"{directory}/images/{name}.jpg", create_image())
            write_file(f"{directory}/annotations/{name}.txt", "20,10,40,20,1,4,0,0\n100,50,60,40,0,0,0,0\n")
    return tmp_path / "source"


@pytest.fixture
def dota_source(tmp_path, write_file, create_image):
    """Two 300x200 training scenes and one for validation, each with a ship and a difficult plane."""
    labels = "imagesource:x\ngsd:1\n10 10 50 10 50 30 10 30 ship 0\n250 150 270 170 260 180 240 160 plane 1\n"
    for split, name in (("train", "P1"), ("train", "P2"), ("val", "P3")):
        write_file(f"source/{split}/images/{name}.png", create_image(300, 200))
        write_file(f"source/{split}/labelTxt/{name}.txt", labels)
    return tmp_path / "source"
