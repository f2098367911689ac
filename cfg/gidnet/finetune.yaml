# For --weights: a gentle rate, since the starting point is already good.
# Synthetic targets and fixed norm statistics keep the target sizes that the new data lacks.
epochs: 20
lr: 0.0005
clip: 0.5
freeze_norms: true
crops: [128]
batch: 8
video_stride: 5
synthetic_share: 0.35
