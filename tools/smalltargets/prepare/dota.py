"""DOTA scenes as overlapping tiles with YOLO and DOTA labels."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from smalltargets.files import escape_name
from smalltargets.formats import dota
from smalltargets.jobs.output_directory import Transaction
from smalltargets.objects import Scene
from smalltargets.prepare.aerial import Item, plan_items
from smalltargets.prepare.destination import Destination
from smalltargets.prepare.splits import Splitting
from smalltargets.prepare.summary import Summary
from smalltargets.prepare.tiles import Tiler, Tiling

__all__ = ["Tiling", "prepare_dota"]

SEQUENCE = r"^.+?(?=__)"  # a source that is already tiled has the scene's name before two underscores


def prepare_dota(
    source: Path,
    directory: Path,
    splitting: Splitting | None = None,
    tiling: Tiling | None = None,
    version: str | None = None,
    classes: Sequence[str] = (),
    workers: int | None = None,
    overwrite: bool = False,
) -> Summary:
    """Cut DOTA scenes into tiles.

    Args:
        source: A directory, a zip or a directory of zips. It is never changed.
        directory: A new directory, or that of an earlier call with the same arguments.
        splitting: By default the published splits are kept.
        tiling: The tiles' size, overlap, scales and encoding.
        version: DOTA's version; by default it is told from the labels.
        classes: For other data sets in DOTA's format.
        workers: How many images are converted at once; by default one for each core.
        overwrite: Whether to replace other contents of `directory`, and delete the images that the source has lost.

    Returns:
        What was written and what was left out.

    Raises:
        OutputConflictError: `directory` is in use, or holds files that would be lost.
        InputError: An option or one of the source's files is invalid.
    """
    splitting, tiling = splitting or Splitting(), tiling or Tiling()
    settings = {"kind": "dota", "version": version, "classes": classes, **asdict(splitting), **asdict(tiling)}
    names = tuple(classes) or dota.NAMES.get(version or "", ())
    summary = Summary(names)

    def read_scene(image: Path, label: Path | None) -> Scene:
        return Scene(
            escape_name(image.stem), image, dota.read_labels(label, names or dota.ALL_NAMES) if label else None
        )

    with Destination(directory, source, settings, overwrite) as destination:
        choose_labels = partial(dota.choose_labels, version=version)
        items = plan_items(source, destination, read_scene, splitting, SEQUENCE, summary, choose_labels)
        summary.names = names or dota.get_class_names(item.scene.objects for item in items)
        all_names = names or dota.ALL_NAMES
        tiler = Tiler(tiling, all_names, splitting.seed, partial(dota.format_labels, names=all_names))

        def convert_scene(item: Item, transaction: Transaction) -> None:
            tiler.write_tiles(item, transaction)
            item.copy_scene(transaction, "labelTxt")

        tasks = [item.create_task(convert_scene) for item in items]
        with tiler.prepare_items(destination, items, tasks, summary, "dota", workers):
            return summary
