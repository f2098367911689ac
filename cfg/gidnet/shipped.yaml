# The shipped gidnet-n and gidnet-t, which must work on other cameras. The model card describes the data.
model: gidnet-n
epochs: 60
validations: 1

data_weights:
  {SIRST: 13, IRSTD-1k-256: 14, IRSTD-1k: 8, NUDT-SIRST: 18, Halmstad: 15, HIT-UAV: 7, MSRS: 5, AIR: 5}
ignore_boxes: [HIT-UAV] # seen from above, people and cars are small warm targets
video_stride: 10
synthetic_share: 0.14
synthetic_frames: 4000

lr: 0.004
clip: 0.5
crops: [192]
batch: 48

zoom: [0.6, 1.7]
contrast: 1.8
tone: 0.4
blur: 0.8
noise: 0.04
restretch: 0.12
invert: 0.06
settle: 0.25
