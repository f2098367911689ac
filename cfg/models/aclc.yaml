# ACLC-Detection: YOLO11 with LCM at layers 3 and 5, CAF-GM in the neck, and Inner-CIoU.
# Layer numbers are YOLO11's, so pretrained=yolo11n.pt fills every unchanged layer.

nc: 80
inner_ciou: 1.15 # the ratio of the auxiliary boxes
scales: # [depth, width, max channels]; aclc-s.yaml is this file at scale s
  n: [0.50, 0.25, 1024]
  s: [0.50, 0.50, 1024]
  m: [0.50, 1.00, 512]
  l: [1.00, 1.00, 512]
  x: [1.00, 1.50, 512]

backbone: # [from, repeats, module, args]
  - [-1, 1, Conv, [64, 3, 2]] # 0 P1/2
  - [-1, 1, Conv, [128, 3, 2]] # 1 P2/4
  - [-1, 2, C3k2, [256, False, 0.25]]
  - [-1, 1, LCM, [256, 3, 2]] # 3 P3/8
  - [-1, 2, C3k2, [512, False, 0.25]]
  - [-1, 1, LCM, [512, 3, 2]] # 5 P4/16
  - [-1, 2, C3k2, [512, True]]
  - [-1, 1, Conv, [1024, 3, 2]] # 7 P5/32
  - [-1, 2, C3k2, [1024, True]]
  - [-1, 1, SPPF, [1024, 5]]
  - [-1, 2, C2PSA, [1024]] # 10

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 6], 1, Concat, [1]]
  - [-1, 2, CAFGM, [512]] # 13

  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 2, CAFGM, [256]] # 16 P3

  - [-1, 1, Conv, [256, 3, 2]]
  - [[-1, 13], 1, Concat, [1]]
  - [-1, 2, CAFGM, [512]] # 19 P4

  - [-1, 1, Conv, [512, 3, 2]]
  - [[-1, 10], 1, Concat, [1]]
  - [-1, 2, CAFGM, [1024]] # 22 P5

  - [[16, 19, 22], 1, Detect, [nc]]
