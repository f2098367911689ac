import pytest

from smalltargets import hardware
from smalltargets.io.discovery import find_files, is_image
from smalltargets.jobs.output_directory import OutputDirectory


def find_names(pattern):
    return [path.name for path in find_files([pattern], is_image, "image")]


def test_every_file_is_used_or_reported(tmp_path, write_file, caplog):
    for name in ("in/a10.png", "in/a2.GIF", "disk/b.jfif", "in/c.heic", "in/notes.txt", "in/.hidden/d.png"):
        write_file(name, "")
    (tmp_path / "in/link").symlink_to(tmp_path / "disk")
    (tmp_path / "in/cycle").symlink_to(tmp_path / "in")
    assert find_names(tmp_path / "in") == ["a2.GIF", "a10.png", "b.jfif"]
    assert "c.heic" in caplog.text and "notes" not in caplog.text


@pytest.mark.parametrize("directory", [".", "runs/one"])
def test_results_are_inputs_only_when_they_are_named(tmp_path, write_file, directory):
    write_file("a.png", "")
    with OutputDirectory(tmp_path / directory, {}, ["masks"]) as output, output.open_transaction("a") as transaction:
        transaction.write("masks/b.png", "")
    assert find_names(tmp_path) == find_names(tmp_path / "**/*.png") == ["a.png"]
    assert find_names(tmp_path / directory / "masks") == find_names(tmp_path / directory / "masks/*") == ["b.png"]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_core_count_follows_a_containers_quota(tmp_path, write_file, monkeypatch, membership, files, expected):
    for name, text in files.items():
        write_file(name, text)
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "_CGROUP_MEMBERSHIP", write_file("membership", membership))
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    assert hardware.get_core_count() == expected
