"""The `gidnet` executable."""

import subprocess
import sys
from pathlib import Path

import pytest

from gidnet import cli
from smalltargets.io.images import write_image

EXECUTABLE = Path(sys.executable).with_name("gidnet")


@pytest.mark.parametrize(
    ("command", "expected_program"),
    [
        ([EXECUTABLE, "predict"], "gidnet predict"),
        ([sys.executable, "-m", "gidnet", "predict"], "python -m gidnet predict"),
        ([sys.executable, "-m", "gidnet.predict"], "python -m gidnet.predict"),
    ],
)
def test_usage_names_the_command_as_typed(command, expected_program):
    output = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True).stdout
    assert output.replace(Path(sys.executable).name, "python").startswith(f"usage: {expected_program} [-h]")


@pytest.mark.parametrize(
    ("subcommand", "option"),
    [("train", "--minutes"), ("val", "--top-hat"), ("predict", "--track"), ("export", "--format"), ("ablate", "--out")],
)
def test_subcommand_receives_its_arguments(subcommand, option, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([subcommand, "--help"])
    assert option in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [[], ["detect", "a.png"]])
def test_missing_or_unknown_subcommand_lists_the_subcommands(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "{train,val,predict,export,ablate}" in capsys.readouterr().err


def test_predict_with_a_cached_conversion_does_not_import_torch(detector, scene):
    write_image(Path("frame.png"), scene([(60, 80)]))
    script = "import sys; from gidnet.cli import main; main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "predict", "frame.png", "--device", "cpu"]
    assert "1 targets in 1 of 1" in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
