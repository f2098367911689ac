"""Export a checkpoint to ONNX or OpenVINO, for any frame size, and check that it gives the same answers."""

import tempfile
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
import torch

from gidnet.blobs import find_blobs
from gidnet.calibration_frames import prepare_calibration_inputs, sample_calibration_frames
from gidnet.checkpoint import is_shipped, load_checkpoint, resolve_weights
from gidnet.command import create_parser
from gidnet.demo import add_sensor_noise, add_target, generate_clouds
from gidnet.inference.candidates import sigmoid
from gidnet.inference.detector import Detector
from gidnet.nn.state import load_model
from gidnet.nn.to_onnx import to_onnx
from smalltargets.errors import InputError, exit_on_error, import_extra
from smalltargets.files import write_bytes
from smalltargets.runtimes import import_openvino
from smalltargets.runtimes.openvino_runtime import OpenVinoModel
from smalltargets.runtimes.quantization import quantize_graph

TOLERANCE = 1e-3
_MAX_UNSHARED_FRACTION = 0.1
_SUFFIXES = {"onnx": ".onnx", "openvino": ".xml"}


def export_model(
    weights: Path, kind: str, out: Path, threshold: float | None = None, int8_sources: Sequence[str] | None = None
) -> str:
    """Write `out` only if it agrees with the checkpoint. Returns how closely it does."""
    if out.suffix != _SUFFIXES[kind]:
        raise InputError(f"--out must end in {_SUFFIXES[kind]} for {kind}")
    if threshold is not None and not 0 < threshold < 1:
        raise InputError(f"the threshold is a probability between 0 and 1, not {threshold}")
    if int8_sources and kind != "openvino":
        raise InputError("--int8 needs --format openvino")
    import_extra("onnxscript", kind)
    frames = sample_calibration_frames(int8_sources) if int8_sources else []
    graph = to_onnx(weights, threshold)
    with tempfile.TemporaryDirectory() as directory:
        draft = Path(directory) / out.name
        if kind == "onnx":
            draft.write_bytes(graph)
        else:
            model = OpenVinoModel(graph).graph
            if frames:
                model = quantize_graph(model, prepare_calibration_inputs(frames, load_checkpoint(weights)[0].stretch))
            import_openvino().save_model(model, draft, compress_to_fp16=False)
        agreement = _check_targets(weights, draft, frames) if frames else _check_probabilities(weights, draft)
        for file in sorted(Path(directory).iterdir()):
            write_bytes(out.with_name(file.name), file.read_bytes())
    return agreement


def _check_probabilities(weights: Path, exported: Path) -> str:
    if not (difference := _measure_max_difference(weights, exported)) <= TOLERANCE:
        raise InputError(f"the export's probabilities are off by {difference:.2g}, so it was not written")
    return f"probabilities within {difference:.1g} of the checkpoint's"


def _check_targets(weights: Path, exported: Path, frames: Sequence[np.ndarray]) -> str:
    """Rounding moves single pixels' probabilities too far for `TOLERANCE`, so whole targets are compared."""
    quantized = Detector(exported, precision="fp32")
    reference = Detector(weights, threshold=quantized.threshold, backend="torch", device="cpu", precision="fp32")
    polarity, shared_count, target_count = reference.choose_polarity(frames), 0, 0
    for frame in frames:
        for mask, other in permutations(each(frame, polarity).mask for each in (reference, quantized)):
            blobs = find_blobs(mask)
            shared_count += int(np.count_nonzero(blobs.sum_per_blob(other[blobs.y, blobs.x])))
            target_count += len(blobs)
    summary = f"{target_count - shared_count} of the two models' {target_count} targets are not shared"
    if target_count - shared_count > max(_MAX_UNSHARED_FRACTION * target_count, 2):
        raise InputError(f"in INT8, {summary}, so the export was not written")
    return f"on {len(frames)} frames, {summary}"


@torch.no_grad()
def _measure_max_difference(weights: Path, exported: Path) -> float:
    model, detector, rng = load_model(weights)[0], Detector(exported, precision="fp32"), np.random.default_rng(0)
    differences = []
    for height, width in ((256, 256), (110, 163)):
        scene = generate_clouds(rng, height, width)
        add_target(scene, width / 3, height / 2)
        stretched = detector.header.stretch(add_sensor_noise(scene, rng))
        expected = model(torch.from_numpy(stretched)[None, None])[0].numpy()
        differences.append(
            np.abs(sigmoid(np.concatenate(detector.runtime(stretched[None, None]))[:, 0]) - sigmoid(expected)).max()
        )
    return float(np.max(differences))


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser("export", __doc__)
    parser.add_argument("--weights", metavar="W", help="gidnet-n (the default), gidnet-t, gidnet-lite or a checkpoint")
    parser.add_argument("--format", choices=_SUFFIXES, required=True)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: beside the weights; for the shipped ones, here"
    )
    parser.add_argument("--threshold", type=float, help="store this threshold, such as a calibrated one")
    parser.add_argument(
        "--int8", nargs="+", action="extend", metavar="SOURCE", help="quantize, calibrating on these images or videos"
    )
    args = parser.parse_args(argv)
    weights = resolve_weights(args.weights)
    beside = (Path(weights.name) if is_shipped(weights) else weights).with_suffix(_SUFFIXES[args.format])
    out = args.out or beside.with_stem(beside.stem + "-int8" * bool(args.int8))
    with exit_on_error():
        print(f"{export_model(weights, args.format, out, args.threshold, args.int8)}: {out}")


if __name__ == "__main__":
    main()
