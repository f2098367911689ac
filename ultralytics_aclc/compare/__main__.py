"""The command line of the comparison."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ultralytics.cfg import smart_value

from smalltargets.errors import exit_on_error
from ultralytics_aclc.compare.rows import TABLES
from ultralytics_aclc.compare.table import compare_models


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m ultralytics_aclc.compare",
        description="Train several models with one recipe and tabulate them. Run it again to resume.",
    )
    parser.add_argument("--data", required=True, help="a data.yaml, as yolo takes it")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--table", choices=TABLES, default="models", help="a set of rows (default: models)")
    which.add_argument("--rows", help="comma-separated names (aclc-s), files (my.yaml) or parts (yolo11n+lcm+inner)")
    parser.add_argument("--seeds", type=seed_list, default=[0], help="comma-separated (default: 0)")
    parser.add_argument("--recipe", default="aclc-aerial.yaml", help="default: aclc-aerial.yaml")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"), help="default: runs/compare")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="yolo train settings, such as epochs=40")
    args = parser.parse_intermixed_args(argv)
    if stray := [word for word in args.overrides if "=" not in word]:
        parser.error(f"{stray[0]} is not key=value")
    overrides = {key: smart_value(value) for key, value in (word.split("=", 1) for word in args.overrides)}
    names = [name.strip() for name in args.rows.split(",") if name.strip()] if args.rows else TABLES[args.table]
    with exit_on_error():
        print(compare_models(args.data, names, args.seeds, args.out, args.recipe, overrides))


def seed_list(text: str) -> list[int]:
    return list(dict.fromkeys(int(seed) for seed in text.split(",")))


if __name__ == "__main__":
    main()
