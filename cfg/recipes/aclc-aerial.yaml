# Our recipe for aerial images:  yolo train cfg=aclc-aerial.yaml model=aclc-p2.yaml data=...
# For views from straight above, as in DOTA, add flipud=0.5.
optimizer: AdamW
lr0: 0.003
momentum: 0.9
weight_decay: 0.01
warmup_bias_lr: 0.0
batch: 16
nbs: 16 # a step after every batch: aerial sets have few images and many objects in each
epochs: 200
patience: 0 # no early stop
imgsz: 640
max_det: 1000

mosaic: 1.0
close_mosaic: 10
scale: 0.4 # shrinking further leaves the smallest objects under two pixels
fliplr: 0.5
augmentations: [] # blur erases small objects, and results should not depend on what else is installed
