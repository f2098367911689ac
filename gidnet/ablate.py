"""The paper's ablations: GISC and SFP on or off, and theta. Other options go to gidnet.train. Re-run to resume."""

import json
from collections.abc import Sequence
from pathlib import Path

from gidnet import train
from gidnet.architecture import Architecture
from gidnet.command import RUNS, create_number_type, create_parser
from gidnet.inference.detector import Detector
from gidnet.scoring.evaluate import Protocol, evaluate_masks
from gidnet.scoring.metrics import format_metrics
from gidnet.training.recipe import load_recipe
from gidnet.training.run import LAST, MODEL
from smalltargets.errors import InputError, OptionError, exit_on_error
from smalltargets.io.sinks import write_csv
from smalltargets.sirst import Sample, find_dataset


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser("ablate", __doc__)
    add = parser.add_argument
    add("--data", required=True, metavar="DIR")
    add("--out", type=Path, default=RUNS / "ablate", metavar="DIR")
    add("--thetas", type=float, nargs="*", default=[0.3, 0.5, 1.0], help="beside 0 and 0.7, which always run")
    add("--size", type=create_number_type(int, 8), help="score at this size (default: native)")
    add("--recipe", default="default", metavar="NAME|FILE")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE")
    args, passed_on = parser.parse_known_args(argv)
    paper_theta = Architecture().theta
    variants = [(theta, sfp) for sfp in (False, True) for theta in (0.0, paper_theta)]  # theta 0 is a plain convolution
    rows = []
    with exit_on_error():
        samples = find_dataset(Path(args.data)).splits.get("test")
        if not samples:
            raise InputError(f"{args.data} has no test list to score the variants on")
        if any(word.startswith("--w") and "--weights".startswith(word.partition("=")[0]) for word in passed_on):
            raise OptionError("--weights fixes the architecture, so its variants cannot be compared: leave it out")
        architecture = load_recipe(args.recipe, args.set).architecture
        for theta, sfp in dict.fromkeys(variants + [(theta, True) for theta in args.thetas]):
            out = args.out / f"theta-{theta:g}{'' if sfp else '-no-sfp'}"
            changes = [*args.set, "architecture=" + json.dumps(architecture | {"theta": theta, "sfp": sfp})]
            options = ["--data", args.data, "--out", str(out), "--recipe", args.recipe, *passed_on]
            train.main([*options, *["--resume"] * (out / LAST).exists(), "--set", *changes])
            metrics = _score_variant(out / MODEL, samples, args.size)
            rows.append((theta, sfp, metrics))
        write_csv(args.out / "ablation.csv", ("theta", "SFP", *rows[0][2]), ([t, s, *f.values()] for t, s, f in rows))
    for theta, sfp, metrics in rows:
        print(f"theta {theta:<4g} SFP {'on ' if sfp else 'off'}  {format_metrics(metrics)}")


def _score_variant(weights: Path, samples: list[Sample], size: int | None) -> dict[str, float | None]:
    detector = Detector(weights, backend="torch", precision="fp32")
    return evaluate_masks(samples, lambda _, frame: detector(frame).probabilities, Protocol(size)).compute_metrics()


if __name__ == "__main__":
    main()
