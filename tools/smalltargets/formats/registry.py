"""Every format of labels and results, by the name that options use."""

from smalltargets.formats import coco, dota, table, vector, visdrone, voc, yolo_labels

FORMATS = {
    "csv": table.FORMAT,
    "coco": coco.FORMAT,
    "dota": dota.FORMAT,
    "visdrone": visdrone.FORMAT,
    "voc": voc.FORMAT,
    "yolo": yolo_labels.FORMAT,
    "vector": vector.FORMAT,
}
RESULT_WRITERS = {name: each.write_predictions for name, each in FORMATS.items() if each.write_predictions}
