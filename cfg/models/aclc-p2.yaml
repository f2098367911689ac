# ACLC layers arranged for very small objects, within YOLO11n's FLOPs: a stride-4 output, paid for by
# a thin P5 stage and by box branches of half the width.

nc: 10
inner_ciou: 1.15
reg_max: 8 # halves the box branches; the P5 output still reaches boxes of 448 px
scales: # [depth, width, max channels]; aclc-s-p2.yaml is this file at scale s
  n: [0.50, 0.25, 1024]
  s: [0.50, 0.50, 1024]
  m: [0.50, 1.00, 512]
  l: [1.00, 1.00, 512]
  x: [1.00, 1.50, 512]

backbone: # [from, repeats, module, args]
  - [-1, 1, Conv, [64, 3, 2]] # 0 P1/2
  - [-1, 1, Conv, [128, 3, 2]] # 1 P2/4
  - [-1, 2, C3k2, [192, False, 0.34]]
  - [-1, 1, Conv, [320, 3, 2]] # 3 P3/8
  - [-1, 4, C3k2, [384, False, 0.5]]
  - [-1, 1, LCM, [512, 3, 2]] # 5 P4/16
  - [-1, 2, C3k2, [512, True]]
  - [-1, 1, LCM, [512, 3, 2]] # 7 P5/32
  - [-1, 1, SPPF, [512, 5]]
  - [-1, 2, C2PSA, [512]] # 9 P5

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 6], 1, Concat, [1]]
  - [-1, 2, CAFGM, [512]] # 12 P4

  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 2, CAFGM, [256, True, 0.75]] # 15

  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [-1, 2, CAFGM, [192, True, 0.67]] # 18 P2

  - [-1, 1, LCM, [256, 3, 2]]
  - [[-1, 15], 1, Concat, [1]]
  - [-1, 2, CAFGM, [256]] # 21 P3

  - [[18, 21, 12, 9], 1, Detect, [nc]]
