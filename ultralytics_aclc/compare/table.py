"""Runs every row and seed of a comparison, and writes its table."""

import json
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import yaml
from ultralytics.cfg import get_cfg
from ultralytics.data.utils import check_det_dataset
from ultralytics.utils.checks import check_imgsz, check_yaml
from ultralytics.utils.torch_utils import select_device

from smalltargets.errors import InputError
from smalltargets.files import read_text, write_text
from smalltargets.formats.yolo import read_split
from smalltargets.hardware import get_cpu_name
from smalltargets.io.sinks import write_csv
from smalltargets.jobs.output_directory import OutputDirectory
from ultralytics_aclc.compare import measure, rows, training

METRICS = ("mAP", "mAP50", "mAP75", "mAP_small", "mAP_medium", "mAP_large")
_FREE_TO_CHANGE = ("device", "workers", "cache", "plots", "val", "verbose")
_RUN_FILES = ("resume.pt", "final.pt", "score.json")
_SET_BY_US = ("data", "model", "seed", "project", "name", "save_dir", "resume", "exist_ok", "cfg")


def compare_models(
    data: str, names: Sequence[str], seeds: Sequence[int], out: Path, recipe: str, overrides: dict[str, Any]
) -> str:
    """Do whatever is not yet done in `out`, write table.md and table.csv there, and return the former."""
    out = out.resolve()
    try:
        settings = _get_settings(recipe, overrides)
        models = {rows.get_row_label(name): rows.build_model_yaml(name) for name in names}
        dataset = check_det_dataset(data)
        device = select_device(settings.get("device") or "", verbose=False)
    except (
        AssertionError,
        SyntaxError,
        TypeError,
        ValueError,
        yaml.YAMLError,
    ) as error:  # Ultralytics' words for bad input
        raise InputError(str(error)) from error
    if not dataset.get(settings["split"]):
        raise InputError(f"{data} has no {settings['split']} split")
    if len(models) < len(names):
        raise InputError("two rows have the same name: rename one of the files")
    settings["data"] = str(Path(dataset["yaml_file"]).resolve())
    split = read_split(dataset[settings["split"]], dataset["names"])
    directories = {name: [out / f"{name}-seed{seed}" for seed in seeds] for name in models}
    runs = [(name, seed, directories[name][index]) for index, seed in enumerate(seeds) for name in models]
    with ExitStack() as locks:
        for name, _, directory in runs:  # so that a table never mixes results of different settings
            job = {"model": models[name]} | {key: settings[key] for key in settings.keys() - _FREE_TO_CHANGE}
            output = OutputDirectory(directory, job, _RUN_FILES, remedy="use the same settings, or another --out")
            locks.enter_context(output).claim(_RUN_FILES)
        for name, seed, directory in runs:
            if not (directory / "score.json").exists():
                weights = training.train_or_resume(models[name], directory, {**settings, "seed": seed})
                score = measure.measure_accuracy(weights, split, {**settings, "device": device})
                write_text(directory / "score.json", json.dumps(score, indent=1))

    finals = {name: directories[name][0] / "final.pt" for name in models}
    times = measure.measure_latencies(finals, settings["imgsz"], device)
    table = [_format_row(name, directories[name], settings["imgsz"], times[name]) for name in models]
    header = ("Model", *METRICS, "mAP by seed", "Parameters (M)", "GFLOPs", "ms")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else get_cpu_name()
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *table)) + (
        f"\nLast epoch of {settings['epochs']}, {Path(recipe).name}, batch {settings['batch']}, "
        f"{settings['imgsz']} px, mean over seeds {', '.join(map(str, seeds))}. "
        f"COCO metrics for upright boxes on {len(split.scenes)} {settings['split']} images. "
        f"Forward time for one image on {hardware} (CPU threads: {torch.get_num_threads()}).\n"
    )
    write_csv(out / "table.csv", header, table)
    write_text(out / "table.md", text)
    return text


def _get_settings(recipe: str, overrides: dict[str, Any]) -> dict[str, Any]:
    chosen = yaml.safe_load(read_text(Path(check_yaml(recipe))))
    if not isinstance(chosen, dict):
        raise InputError(f"{recipe} is not a recipe: it must hold `key: value` lines")
    if clash := [key for key in _SET_BY_US if key in overrides]:
        raise InputError(f"{clash[0]}= cannot be set here: use --data, --rows, --seeds, --out or --recipe")
    settings = {"val": False, "plots": False, **{k: v for k, v in chosen.items() if k not in _SET_BY_US}, **overrides}
    full = get_cfg(overrides=settings)
    if not full.save:
        raise InputError("save=False would leave nothing to resume from")
    imgsz = check_imgsz(full.imgsz, stride=32, max_dim=1)
    return {**settings, "imgsz": imgsz, "epochs": full.epochs, "batch": full.batch, "split": full.split}


def _format_row(name: str, directories: Sequence[Path], imgsz: int, milliseconds: float) -> list[str]:
    scores = [json.loads(read_text(directory / "score.json")) for directory in directories]
    means = [
        "n/a" if scores[0][key] is None else f"{statistics.mean(score[key] for score in scores):.2f}" for key in METRICS
    ]
    by_seed = ", ".join(f"{score['mAP'] or 0:.2f}" for score in scores)
    parameters, gflops = measure.measure_size(directories[0] / "final.pt", imgsz)
    return [name, *means, by_seed, f"{parameters / 1e6:.2f}", f"{gflops:.2f}", f"{milliseconds:.1f}"]
