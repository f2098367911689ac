# Generated aerial scenes, for trying the commands. They are drawn on first use, and nothing is downloaded.
path: aerial-demo # under Ultralytics' datasets directory
train: images/train
val: images/val
names:
  0: vehicle
  1: ship
  2: storage-tank
download: |
  from ultralytics_aclc.demo import write_dataset
  write_dataset(yaml["path"])
