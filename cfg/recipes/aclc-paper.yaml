# The paper's recipe (its Table 2), with no augmentation:  yolo train cfg=aclc-paper.yaml model=aclc.yaml data=...
# What the paper leaves out, such as warm-up and rate decay, stays at Ultralytics' defaults.
optimizer: SGD
lr0: 0.001
momentum: 0.937
weight_decay: 0.0005
batch: 16
epochs: 200
patience: 0 # no early stop
imgsz: 640
iou: 0.45

mosaic: 0.0
close_mosaic: 0
mixup: 0.0
cutmix: 0.0
copy_paste: 0.0
hsv_h: 0.0
hsv_s: 0.0
hsv_v: 0.0
degrees: 0.0
translate: 0.0
scale: 0.0
shear: 0.0
perspective: 0.0
flipud: 0.0
fliplr: 0.0
bgr: 0.0
augmentations: [] # otherwise an installed albumentations adds blur, grey and CLAHE
