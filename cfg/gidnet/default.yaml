# GIDNet's default recipe. Any other recipe, and --set, changes only the keys that it names.
model: gidnet-lite # or gidnet-n, gidnet-t, or gidnet, the paper's network
architecture: {} # changes to that model, such as {theta: 0.5, sfp: false}
epochs: 200 # an epoch is as many pixels as the training frames hold
val_share: 0.1 # fraction of the training list held out for the curves and calibration, when the data has no val list
validations: 10 # how many times to validate, evenly spaced

data_weights: {} # by directory name, such as {SIRST: 2}; others get 1. If none applies, sets count by their frames
ignore_boxes: [] # directory names of sets whose boxed objects are neither targets nor background
polarity: auto # or white-hot or black-hot. auto inverts a set whose boxed objects are darker than their surroundings
video_stride: 3 # use every Nth frame of a video file
synthetic_share: 0 # fraction of crops with generated targets of 1 to 72 px
synthetic_frames: 1000 # how many such frames to generate

optimizer: muon # muon, adamw or adagrad; the rate falls to zero on a cosine
lr: 0.007
weight_decay: 0.05
warmup: 0.02 # fraction of the run over which the rate rises
clip: 0 # largest gradient norm; 0 for no limit
freeze_norms: false # keep the batch norms' statistics as they are
loss: {pooled_iou: 1, image_iou: 0.5, pixel: 0.02} # weights; also peak, and sls, the paper's loss
confidence_loss: 0.3 # weight of the confidence channel's loss, in models that have one
plain_iou_epochs: 0 # first epochs that use image_iou alone

size: 0 # resize every frame to this square first; 0 keeps the native size
crops: [64, 64, 128] # crop size in each equal part of the run
batch: 4 # crops per step and process at the last size; smaller crops come in larger numbers
target_share: 0.6 # fraction of crops that are placed over a target
clutter_share: 0.25 # fraction that are placed over a bright spot that is no target

zoom: [0.75, 1.33] # range of magnification
zoom_share: 0.5 # fraction of crops that are zoomed; the others keep their exact pixels
rotate: 0 # largest rotation in degrees; flips and quarter turns apply as well
contrast: 1.5 # largest factor by which contrast is raised or lowered
tone: 0.0 # largest change in the slope of the tone curve between dark and bright
blur: 0.0 # largest fraction of a 3x3 blur that is mixed in, or subtracted to sharpen
noise: 0.0 # largest deviation of added noise, as a fraction of the frame's spread
restretch: 0.0 # fraction of crops stretched as if they were the whole frame of a deeper sensor
invert: 0.0 # fraction of crops that are inverted and labelled as having no target
settle: 0 # last fraction of the run, in which crops with masks are not zoomed, flipped or changed by the keys above
