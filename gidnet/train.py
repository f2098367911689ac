"""Train GIDNet on SIRST, IRSTD-1k, NUDT-SIRST or your own images or videos with masks or boxes."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import torch

from gidnet.architecture import MODELS
from gidnet.checkpoint import POLARITIES, SHIPPED_WEIGHTS, load_checkpoint, resolve_weights
from gidnet.command import RUNS, create_number_type, create_parser, reserve_directory
from gidnet.data.datasets import find_dataset
from gidnet.demo import write_demo_set
from gidnet.scoring.metrics import format_metrics
from gidnet.training.loop import Trainer
from gidnet.training.recipe import load_recipe
from gidnet.training.report import METRICS
from gidnet.training.run import LAST, MODEL, OUTPUTS, Machine, Run
from smalltargets.distributed import (
    broadcast_object,
    get_rank,
    get_rank_core_count,
    get_world_size,
    init_process_group,
    wait_for_ranks,
)
from smalltargets.errors import InputError, OptionError, OutputConflictError, exit_on_error
from smalltargets.hardware import get_core_count, keep_freed_memory
from smalltargets.jobs.journal import JOURNAL, hash_values
from smalltargets.jobs.output_directory import OutputDirectory
from smalltargets.runtimes.devices import DTYPES, select_device, select_training_dtype

_DEMO_EPOCHS = 30


def main(argv: Sequence[str] | None = None) -> None:
    args = _build_parser().parse_args(argv)
    with exit_on_error(), ExitStack() as resources:
        device = select_device(args.device)
        if device.type == "cuda":
            device = select_device("cuda") if get_world_size() > 1 else device  # a GPU for each rank
            torch.cuda.set_device(device)
        init_process_group(uses_cuda=device.type == "cuda")
        if get_rank() > 0:
            logging.getLogger("gidnet").setLevel(logging.WARNING)
        out = args.out
        if not out and get_rank() == 0:
            out = _find_latest_run() if args.resume else resources.enter_context(reserve_directory("train"))
        out = broadcast_object(out)
        run = _load_resumed_run(args, out) if args.resume else _create_run(args, out)
        loads_for_gpu = device.type == "cuda" and run.augment  # otherwise a GPU samples its own crops
        default_workers = max(min(get_rank_core_count() - 1, 8), 0) if loads_for_gpu else 0
        workers = default_workers if args.workers is None else args.workers
        machine = Machine(device, select_training_dtype(device, args.precision), workers, args.memory_gb, args.compile)
        torch.set_num_threads(min(torch.get_num_threads(), get_core_count()))  # torch ignores a container's quota
        with OutputDirectory(
            out, {"command": "train"}, OUTPUTS, overwrite=args.resume, remedy="change --out"
        ) as output:
            _require_new_run(out, args.resume)  # again, now that no other process can write
            if get_rank() == 0:  # another machine may not see the directory
                output.claim(OUTPUTS)
            trainer = Trainer(run, out, machine, args.resume)
            keep_freed_memory()  # only now, since it would make the growing frame store copy itself
            trainer.train()
        if get_rank() == 0:
            if metrics := {key: value for key, value in trainer.progress.history[-1].items() if key in METRICS}:
                print("validation:", format_metrics(metrics))
            print(f"weights: {out / MODEL}")
        del trainer
        wait_for_ranks()  # for rank 0's last save


def _build_parser() -> argparse.ArgumentParser:
    parser = create_parser("train", __doc__)
    add = parser.add_argument
    add("--data", nargs="+", action="extend", metavar="DIR", help="one or more data sets (default: generated scenes)")
    weight = create_number_type(float, 0, strictly=True)
    add(
        "--data-weights",
        nargs="+",
        action="extend",
        type=weight,
        metavar="W",
        help="each data set's fraction of the crops, in order",
    )
    add("--polarity", choices=POLARITIES, help="of the data (default: auto, which judges by the boxed objects)")
    add("--out", type=Path, metavar="DIR", help=f"default: a new directory under {RUNS}")
    add("--model", choices=MODELS, help="default: the recipe's")
    add("--recipe", metavar="NAME|FILE", help="default, settled, paper, shipped, finetune or a YAML file")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="change keys of the recipe")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--epochs", type=create_number_type(int, 1))
    budget.add_argument(
        "--minutes", type=create_number_type(float, 0, strictly=True), help="fit the schedule into this time"
    )
    add("--resume", action="store_true", help="go on with the run in --out, or with the latest one")
    add("--weights", nargs="?", const=SHIPPED_WEIGHTS, help="fine-tune this checkpoint or shipped model")
    add("--augment", metavar="FILE", help="a saved albumentations pipeline to apply as well")
    add("--seed", type=create_number_type(int, 0), help="default: 0")
    add("--device", help="default: cuda where there is one, else cpu")
    add("--precision", choices=("auto", *DTYPES), default="auto")
    add("--compile", action="store_true", help="torch.compile the step: worth its start-up on long GPU runs")
    add(
        "--workers",
        type=create_number_type(int, 0),
        help="processes that make batches (default: 0; up to 8 for a GPU with --augment)",
    )
    add(
        "--memory-gb",
        type=create_number_type(float, 0),
        default=4,
        help="frames past this stream from disk (default: 4)",
    )
    return parser


def _require_new_run(output_directory: Path, resumes: bool) -> None:
    if not resumes and any((output_directory / name).exists() for name in (LAST, MODEL)):
        raise OutputConflictError(f"{output_directory} already holds a run: pass --resume, or another --out")


def _create_run(args: argparse.Namespace, out: Path) -> Run:
    _require_new_run(out, resumes=False)
    recipe = load_recipe(args.recipe or ("finetune" if args.weights else "default"), args.set)
    if args.weights:
        stored = load_checkpoint(resolve_weights(args.weights))[0].architecture
        if (
            args.model
            or any(change.startswith("model=") for change in args.set)
            or stored.with_values(recipe.architecture) != stored
        ):
            raise OptionError(
                "--weights decides the model and its architecture: leave out --model and those recipe keys"
            )
    epochs = args.epochs or (recipe.epochs if args.data else _DEMO_EPOCHS)
    recipe = replace(recipe, model=args.model or recipe.model, epochs=epochs, polarity=args.polarity or recipe.polarity)
    if args.data_weights and len(args.data_weights) != len(args.data or ()):
        raise InputError(f"--data-weights has {len(args.data_weights)} values for {len(args.data or ())} --data sets")
    data = args.data or broadcast_object([write_demo_set(out / "demo-data")] if get_rank() == 0 else [])
    weights = args.weights and str(resolve_weights(args.weights).resolve())
    augment = args.augment and str(Path(args.augment).resolve())
    digests = [_hash_training_data(directory) for directory in data]
    return Run(_resolve_paths(data), recipe, args.seed or 0, args.minutes, weights, augment, args.data_weights, digests)


def _load_resumed_run(args: argparse.Namespace, out: Path) -> Run:
    """The stored run. Its budget may change and its data may have moved; nothing else may differ."""
    run = Run.load_from(out)
    stored = asdict(run.recipe) | {"seed": run.seed, "augment": run.augment, "data_weights": run.data_weights}
    requested = asdict(load_recipe(args.recipe or ("finetune" if run.weights else "default"), args.set))
    named = set(requested) - {"model", "epochs"} if args.recipe else {change.partition("=")[0] for change in args.set}
    requested = {key: requested[key] for key in named if key in requested}
    requested |= {"model": args.model, "seed": args.seed, "augment": args.augment and str(Path(args.augment).resolve())}
    requested |= {"data_weights": args.data_weights, "polarity": args.polarity}
    for key, value in requested.items():
        if value is not None and value != stored[key]:
            raise InputError(f"the run in {out} has {key} {stored[key]}, not {value}: to change it, start a new run")
    if args.weights and str(resolve_weights(args.weights).resolve()) != run.weights:
        raise OptionError(f"the run in {out} started from weights={run.weights}: to change that, start a new run")
    if args.epochs or args.minutes:
        changed = replace(
            run, minutes=args.minutes, recipe=replace(run.recipe, epochs=args.epochs or run.recipe.epochs)
        )
        if changed != run and args.data and not args.out:  # the repeated command is that of another run
            raise OptionError(f"the latest run, {out}, has another budget: to change it, pass --out {out}")
        run = changed
    if args.data and len(args.data) != len(run.data):
        raise InputError(f"the run in {out} has {len(run.data)} data sets, not {len(args.data)}: start a new run")
    data = _resolve_paths(args.data or run.data)
    for stored_path, path, digest in zip(run.data, data, run.data_digests or [""] * len(data), strict=True):
        if path != stored_path and (digest != _hash_training_data(path) if digest else Path(stored_path).exists()):
            raise OutputConflictError(f"the run in {out} trained on {stored_path}, not on {path}: start a new run")
    return replace(run, data=data)


def _hash_training_data(directory: str | Path) -> str:
    return hash_values(sorted(clip.compute_digest() for clip in find_dataset(Path(directory)).splits.get("train", [])))


def _find_latest_run() -> Path:
    """The one that was last started or saved, even if it has no checkpoint yet."""
    checkpoints = [*RUNS.glob(f"*/{LAST}"), *RUNS.glob(f"train*/{JOURNAL}")]
    if not checkpoints:
        raise InputError(f"nothing to resume under {RUNS}: name the run with --out")
    return max(checkpoints, key=lambda path: path.stat().st_mtime).parent


def _resolve_paths(directories: Sequence[str | Path]) -> list[str]:
    return [str(Path(directory).resolve()) for directory in directories]


if __name__ == "__main__":
    main()
