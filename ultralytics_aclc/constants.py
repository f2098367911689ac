"""Names that both the import hook and the layers need."""

# Ultralytics pip-installs any missing module that a checkpoint names, unless it lies under `ultralytics.`,
# and ULTRALYTICS_SAFE_LOAD admits layers from `ultralytics.nn.modules` alone.
CHECKPOINT_MODULE = "ultralytics.nn.modules.aclc"

# Of a model trained on prepared tiles, and in its exports' metadata: {"tile": side in the scene, "trained_imgsz": ...}
TILING_ATTRIBUTE = "scene_tiling"
