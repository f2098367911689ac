# For many hundreds of frames whose masks were all drawn the same way, as in IRSTD-1k and NUDT-SIRST.
# Such masks often sit a fraction of a pixel to one side of their targets, which flipped crops cannot teach.
loss: {pooled_iou: 1, image_iou: 0.5, pixel: 0.02, peak: 0.1}
crops: [32, 32, 128]
settle: 0.5
