"""Detection over images of any size, with any Ultralytics box or oriented-box model."""

from ultralytics_aclc.scenes.detector import SceneDetector
from ultralytics_aclc.scenes.predict import predict_scenes
from ultralytics_aclc.scenes.val import val_scenes

__all__ = ["SceneDetector", "predict_scenes", "val_scenes"]
