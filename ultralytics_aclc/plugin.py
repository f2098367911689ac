"""Every change that this package makes to Ultralytics. None alters what a stock model computes.

This module loads while Ultralytics is still being imported, so the wrappers import what they need when called.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from smalltargets.config import CFG_DIR
from smalltargets.errors import InputError
from smalltargets.files import atomic_path, write_bytes
from smalltargets.hardware import keep_freed_memory
from ultralytics_aclc.constants import TILING_ATTRIBUTE
from ultralytics_aclc.options import Options, has_aclc_layers, has_light_head, uses_aclc_features
from ultralytics_aclc.shipped import resolve_weights

SUPPORTED = "ultralytics>=8.4.277,<8.5"

_SCALE_IN_NAME = re.compile(r"(?<=^aclc)-([nsmlx])(?=[-.])")
_CALIBRATION_IMAGE_COUNT = 64
_unpatched: list[str] = []


class UnsupportedUltralytics(RuntimeError):
    def __init__(self, cause: str) -> None:
        version = sys.modules["ultralytics"].__version__
        super().__init__(f'ACLC cannot work with Ultralytics {version} ({cause}): run  pip install "{SUPPORTED}"')


def patch(module: ModuleType) -> None:
    """Wrap one of `hook.PATCHED_MODULES`. What cannot be wrapped is reported when one of our models is used."""
    if module.__name__.endswith("checks"):
        _wrap_attribute(module, "check_file", _check_file)
        return
    if module.__name__.endswith("exporter"):
        if exporter := getattr(module, "Exporter", None):  # it builds `metadata` and uses it within one method
            exporter.metadata = property(lambda self: vars(self)["metadata"], _set_export_metadata)
        return
    if module.__name__.endswith("openvino"):
        _wrap_attribute(module, "torch2openvino", _convert_to_openvino)
        return
    if module.__name__.endswith("trainer"):
        trainer = getattr(module, "BaseTrainer", None)
        _wrap_attribute(trainer, "setup_model", _setup_model)
        _wrap_attribute(trainer, "_setup_train", _setup_train)
        _wrap_attribute(trainer, "validate", _validate_model)
        _wrap_attribute(trainer, "save_model", _save_model)
        _wrap_attribute(trainer, "final_eval", _finish_training)
        return
    _wrap_attribute(module, "yaml_model_load", _yaml_model_load)
    _wrap_attribute(module, "parse_model", _parse_model)
    _wrap_attribute(module, "torch_safe_load", _load_checkpoint)
    detector = getattr(module, "DetectionModel", None)
    _wrap_attribute(detector, "loss", _compute_loss)
    _wrap_attribute(detector, "fuse", _fuse_layers)
    _wrap_attribute(detector, "init_criterion", _init_criterion)
    for model in vars(module).values():
        if isinstance(model, type) and detector in model.__mro__[1:] and "init_criterion" in vars(model):
            _wrap_attribute(model, "init_criterion", _init_criterion)


def _wrap_attribute(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name, None)
    if not callable(original):
        _unpatched.append(name)
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    for module_name, module in list(sys.modules.items()):  # those that have already imported it by name
        if module_name.startswith("ultralytics.") and vars(module).get(name) is original:
            setattr(module, name, wrapped)


def _require_patches() -> None:
    if _unpatched:
        raise UnsupportedUltralytics(f"it has no {', '.join(_unpatched)}")


def _find_bundled_file(name: object) -> Path | None:
    """Our model, recipe or data set YAML with this bare name."""
    if not re.fullmatch(r"[\w-]+\.yaml", str(name)):
        return None
    paths = (CFG_DIR / directory / str(name) for directory in ("models", "recipes", "data"))
    return next((path for path in paths if path.is_file()), None)


def _check_file(original: Callable[..., Any], file: Any, *args: Any, **kwargs: Any) -> Any:
    if (bundled := _find_bundled_file(file)) and not Path(file).exists():
        if bundled.parent.name == "models":
            _require_patches()
        file = str(bundled)
    return original(file, *args, **kwargs)


def _yaml_model_load(original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    """Read aclc-s-p2.yaml as aclc-p2.yaml at scale s, as Ultralytics reads yolo11s.yaml."""
    named = Path(path)
    letter = _SCALE_IN_NAME.search(named.name)
    source = named.with_name(_SCALE_IN_NAME.sub("", named.name)) if letter and not named.exists() else path
    model = original(source, *args, **kwargs)
    if letter:
        model.update(scale=letter[1], yaml_file=str(path))
    elif named.name.startswith("aclc") and not model.get("scale") and "n" in model.get("scales", ()):
        model["scale"] = "n"
    return model


def _parse_model(original: Callable[..., Any], d: Any, *args: Any, **kwargs: Any) -> Any:
    if uses_aclc_features(d):
        _require_patches()
        Options.from_yaml(d)  # a mistake shows now, and not after the data set has loaded
        if has_aclc_layers(d):
            _register_layers(original)
            with _force_light_head() if d.setdefault("light_head", has_light_head(d)) else nullcontext():
                layers, saved = original(_with_input_widths(d), *args, **kwargs)
            if "reg_max" in d and getattr(layers[-1], "reg_max", d["reg_max"]) != d["reg_max"]:
                raise UnsupportedUltralytics("it ignores this model's reg_max")
            return layers, saved
    return original(d, *args, **kwargs)


@contextmanager
def _force_light_head() -> Iterator[None]:
    """parse_model builds YOLOv8's head unless it has met a C3k2 row, and CAFGM may have replaced them all."""
    from ultralytics.nn.modules.head import Detect

    original = Detect.__init__

    def initialise_head(head: Any, *args: Any, **kwargs: Any) -> None:
        head.legacy = False
        original(head, *args, **kwargs)

    Detect.__init__ = initialise_head  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Detect.__init__ = original  # type: ignore[method-assign]


def _load_checkpoint(original: Callable[..., Any], weight: Any, *args: Any, **kwargs: Any) -> Any:
    loaded = original(resolved := resolve_weights(weight), *args, **kwargs)
    # Training rebuilds a model from its YAML, which in release 0.1's checkpoints does not name their head.
    for model in filter(None, map(loaded[0].get, ("model", "ema"))) if isinstance(loaded[0], dict) else ():
        if has_aclc_layers(getattr(model, "yaml", None) or {}) and getattr(head := model.model[-1], "cv3", None):
            model.yaml.setdefault("light_head", not hasattr(head.cv3[0][0], "conv"))
    return loaded if resolved is weight else (loaded[0], weight)  # exports go beside this path, so not into the package


def _with_input_widths(model: dict[str, Any]) -> dict[str, Any]:
    """CEM and SimAM keep their input's width, so a width written in their rows, as for other layers, is dropped."""

    def rewrite_row(row: list[Any]) -> list[Any]:
        source, repeats, name, args = row
        if name in ("CEM", "SimAM") and args and isinstance(args[0], int) and args[0] > 0:
            args = args[1:]
        # parse_model replaces these strings with its variables, as it does "nc": all widths so far, and the source.
        return [source, repeats, name, ["ch", "f", *args] if name == "CEM" else args]

    return {**model, **{part: [rewrite_row(row) for row in model[part]] for part in ("backbone", "head")}}


@functools.cache
def _register_layers(parse_model: Callable[..., Any]) -> None:
    """Put our layers where parse_model looks up names, and check on a tiny model that it scales them."""
    import torch
    from ultralytics.nn import tasks

    from ultralytics_aclc.layers import CAFGM, CEM, LCM, SimAM

    def create_layer_proxy(layer: type, build: Callable[..., Any], like: type | None = None) -> type:
        # parse_model scales only the classes in sets of its own, so ours compare equal to one of those.
        behaviour = {
            "__call__": lambda _, *args: build(*args),
            "__eq__": lambda self, other: other is self or other is like,
            "__hash__": lambda _: hash(like),
        }
        metaclass = type("StandIn", (type,), behaviour)
        return metaclass(layer.__name__, (torch.nn.Module,), {"__module__": layer.__module__})

    probe = {
        "nc": 1,
        "scales": {"n": [0.5, 0.25, 1024]},
        "scale": "n",
        "backbone": [[-1, 1, "LCM", [32]], [-1, 4, "CAFGM", [64]]],
        "head": [[0, 1, "CEM", []], [-1, 1, "SimAM", []]],
    }
    try:
        vars(tasks).update(
            LCM=create_layer_proxy(LCM, LCM, like=tasks.Conv),
            CAFGM=create_layer_proxy(CAFGM, CAFGM, like=tasks.C2f),
            CEM=create_layer_proxy(CEM, lambda widths, source, *args: CEM(widths[source], *args)),
            SimAM=SimAM,
        )
        with torch.device("meta"):  # draws no random numbers
            layers = parse_model(_with_input_widths(probe), 3, verbose=False)[0]
        built_sizes = layers[1].cv2.conv.out_channels, len(layers[1].m), layers[2].excite[0].in_features
    except Exception as error:
        raise UnsupportedUltralytics(f"its parse_model cannot build our layers: {error!r}") from error
    if built_sizes != (16, 2, 8):
        raise UnsupportedUltralytics("its parse_model does not scale our layers")


def _init_criterion(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    criterion = original(model, *args, **kwargs)
    if not uses_aclc_features(getattr(model, "yaml", None)):
        return criterion
    from ultralytics.utils import LOGGER, loss, tal

    from ultralytics_aclc.assigner import create_sparse_assigner
    from ultralytics_aclc.box_loss import BoxLoss

    _require_patches()
    options = Options.from_yaml(model.yaml)
    for part in (criterion.one2many, criterion.one2one) if hasattr(criterion, "one2many") else (criterion,):
        if options.box_loss != "ciou":
            if type(getattr(part, "bbox_loss", None)) is not loss.BboxLoss:
                raise InputError(
                    f"{options.box_loss} replaces CIoU, which {type(part).__name__} does not use (oriented boxes "
                    "use ProbIoU): remove `inner_ciou` and `box_loss` from the model YAML"
                )
            part.bbox_loss = BoxLoss(part.bbox_loss, options.box_loss, options.ratio)
        if options.sparse:
            kind = type(getattr(part, "assigner", None))
            rotated = kind is tal.RotatedTaskAlignedAssigner
            known = rotated or kind is tal.TaskAlignedAssigner
            if known and (sparse := create_sparse_assigner(part.assigner, part.stride.tolist(), rotated)):
                part.assigner = sparse
            else:
                LOGGER.warning("ACLC: this task or Ultralytics release has other assignment rules; using its assigner")
    return criterion


def _compute_loss(
    original: Callable[..., Any], model: Any, batch: Any, preds: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if preds is None and model.training and _uses_fast_cpu(model):
        from ultralytics_aclc import training

        preds = training.forward(model, batch["img"])
    return original(model, batch, preds, *args, **kwargs)


def _setup_train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(trainer, *args, **kwargs)
    if _uses_fast_cpu(trainer.model) and trainer.device.type == "cpu":
        from ultralytics_aclc import training

        training.use_all_cores()
        keep_freed_memory()
    return result


def _setup_model(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Layers that `pretrained=` cannot fill would start at random, and destroy what the others know."""
    checkpoint = original(trainer, *args, **kwargs)
    config, is_first_rank = (
        getattr(trainer.model, "yaml", None) or {},
        int(os.environ.get("RANK", -1)) <= 0,
    )  # DDP copies it
    if has_aclc_layers(config) and getattr(trainer.model, "pt_path", None) and is_first_rank and not trainer.resume:
        from ultralytics_aclc.adapt.pretrained import adapt_pretrained_weights

        adapt_pretrained_weights(trainer, Options.from_yaml(config))
    _store_tiling(trainer)
    return checkpoint


def _store_tiling(trainer: Any) -> None:
    """So that `aclc predict` shows a model, stock or ours, the scale of the prepared tiles that it was trained on."""
    prepared = trainer.data.get("smalltargets") if isinstance(getattr(trainer, "data", None), dict) else None
    if isinstance(prepared, dict) and isinstance(tile := prepared.get("window") or prepared.get("tile"), int):
        imgsz = trainer.args.imgsz if isinstance(trainer.args.imgsz, int) else max(trainer.args.imgsz)
        setattr(trainer.model, TILING_ATTRIBUTE, {"tile": tile, "trained_imgsz": -(-imgsz // 32) * 32})


def _set_export_metadata(exporter: Any, metadata: dict[str, Any]) -> None:
    tiling = getattr(getattr(exporter, "model", None), TILING_ATTRIBUTE, None)
    vars(exporter)["metadata"] = metadata | {TILING_ATTRIBUTE: tiling} if tiling else metadata


def _convert_to_openvino(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """On a CPU without VNNI, Ultralytics' own INT8 costs `aclc-thermal.pt` a third of its mAP50."""
    is_aclc = any(has_aclc_layers(getattr(module, "yaml", None) or {}) for module in model.modules())
    if not is_aclc or kwargs.get("quantize") != 8 or len(args) > 1 or kwargs.get("output_dir"):
        return original(model, *args, **kwargs)
    from smalltargets.runtimes.quantization import quantize_graph

    batches = iter(kwargs.pop("calibration_dataset"))
    inputs = [first := next(batches), *islice(batches, (_CALIBRATION_IMAGE_COUNT - 1) // len(first))]
    return quantize_graph(original(model, *args, **kwargs | {"quantize": None}), inputs)


def _validate_model(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not (_uses_fast_cpu(trainer.model) and trainer.device.type == "cpu"):
        return original(trainer, *args, **kwargs)
    from ultralytics_aclc import training

    with training.channels_last(trainer.ema):
        return original(trainer, *args, **kwargs)


class _SafePath(type(Path())):  # type: ignore[misc]
    def write_bytes(self, data: bytes) -> None:
        write_bytes(Path(self), data)


def _save_model(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Ultralytics writes checkpoints in place, so a kill or a full disk would destroy the previous one."""
    if not uses_aclc_features(getattr(getattr(trainer.ema, "ema", None), "yaml", None)):
        return original(trainer, *args, **kwargs)
    paths = trainer.last, trainer.best
    trainer.last, trainer.best = map(_SafePath, paths)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer.last, trainer.best = paths


def _finish_training(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The last step rewrites the checkpoints without their optimiser, also in place."""
    if not uses_aclc_features(getattr(getattr(trainer.ema, "ema", None), "yaml", None)):
        return original(trainer, *args, **kwargs)
    module: Any = sys.modules["ultralytics.engine.trainer"]
    strip_optimizer = module.strip_optimizer

    def strip_atomically(path: Path, **options: Any) -> Any:
        with atomic_path(path) as partial:
            path.copy(partial)
            return strip_optimizer(partial, **options)

    module.strip_optimizer = strip_atomically
    try:
        return original(trainer, *args, **kwargs)
    finally:
        module.strip_optimizer = strip_optimizer


def _uses_fast_cpu(model: Any) -> bool:
    return uses_aclc_features(getattr(model, "yaml", None)) and Options.from_yaml(model.yaml).fast_cpu


def _fuse_layers(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    fused = original(model, *args, **kwargs)
    if has_aclc_layers(getattr(model, "yaml", {})):
        from ultralytics_aclc.folding import fold

        fold(model)
    return fused
