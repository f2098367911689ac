"""`yolo train pretrained=W` for a model that has our layers, so that W cannot fill all of it."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from ultralytics.nn.modules import Detect
from ultralytics.nn.tasks import load_checkpoint
from ultralytics.utils import LOGGER

from smalltargets.formats.yolo import list_images
from ultralytics_aclc.adapt.distillation import BATCH_SIZE, Budget, distil_model
from ultralytics_aclc.adapt.features import distil_features
from ultralytics_aclc.adapt.replacement import create_student, find_replaced_layers
from ultralytics_aclc.options import Options
from ultralytics_aclc.shipped import resolve_weights
from ultralytics_aclc.training import use_all_cores

_MAX_PASSES, _MAX_STEPS = 10, 1000  # over the training images, and in all


def adapt_pretrained_weights(trainer: Any, options: Options) -> None:
    """Distil the trainer's pretrained weights into its model's new layers, on the training images."""
    if options.adapt_steps == 0 or not Path(resolve_weights(trainer.model.pt_path)).is_file():
        return
    teacher = load_checkpoint(trainer.model.pt_path)[0].to(trainer.device)
    model, layer_types = trainer.model, [list(map(type, each.model)) for each in (teacher, trainer.model)]
    has_same_input = teacher.yaml.get("channels", 3) == model.yaml.get("channels", 3)
    is_detector = all(isinstance(each.model[-1], Detect) for each in (teacher, model))
    if teacher.is_fused() or layer_types[0][:-1] == layer_types[1][:-1] or not (has_same_input and is_detector):
        return
    sources = trainer.data["train"] if isinstance(trainer.data["train"], list) else [trainer.data["train"]]
    images = [image for source in sources for image in list_images(Path(source))]
    if options.fast_cpu:
        use_all_cores()
    budget = Budget(options.adapt_steps or min(-(-_MAX_PASSES * len(images) // BATCH_SIZE), _MAX_STEPS))
    imgsz = trainer.args.imgsz if isinstance(trainer.args.imgsz, int) else 640
    student = create_student(teacher, model.yaml) if type(teacher) is type(model) else None
    if student and (indices := find_replaced_layers(student, teacher)):
        LOGGER.info(f"ACLC: distilling the pretrained weights into layers {indices}, in {budget.steps} steps")
        distil_model(student, teacher, indices, images, imgsz, budget, trainer.args.seed)
    else:
        LOGGER.info(f"ACLC: distilling the pretrained features into a model of another layout, in {budget.steps} steps")
        distil_features(
            student := deepcopy(model).to(trainer.device), teacher, images, imgsz, budget, trainer.args.seed
        )
    model.load(student.cpu(), verbose=False)
