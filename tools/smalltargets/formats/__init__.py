"""Label and result files: VisDrone, DOTA, YOLO and COCO."""
