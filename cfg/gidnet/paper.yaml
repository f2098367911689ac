# The paper's recipe (section 3.1), on whole frames resized to 256x256. It gives no rotation range.
model: gidnet
epochs: 800
val_share: 0

optimizer: adagrad
lr: 0.05
weight_decay: 0
warmup: 0
loss: {sls: 1}
plain_iou_epochs: 5

size: 256
crops: [256]
batch: 4

zoom_share: 0
rotate: 15
contrast: 1
noise: 0
restretch: 0
