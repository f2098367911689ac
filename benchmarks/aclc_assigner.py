"""Time and peak memory of the sparse assigner against Ultralytics' own, on one thread at 640 px."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

from timing import create_parser, median_seconds, print_table

P3, P2 = [8, 16, 32], [4, 8, 16, 32]
CASES = {  # strides, boxes in each of 16 images, their sides in pixels, oriented
    "600 small boxes": (P3, 600, (4, 40), False),
    "600 small boxes, P2 head": (P2, 600, (4, 40), False),
    "600 small oriented boxes": (P3, 600, (4, 40), True),
    "8 large boxes": (P3, 8, (100, 500), False),
    "1 large box": (P3, 1, (400, 600), False),
    "8 large oriented boxes": (P3, 8, (100, 500), True),
}


def measure(case, sparse):
    import torch
    from ultralytics.utils.ops import xywh2xyxy
    from ultralytics.utils.tal import RotatedTaskAlignedAssigner, TaskAlignedAssigner, make_anchors

    from ultralytics_aclc.assigner import SparseAssigner

    strides, count, (low, high), oriented = CASES[case]
    torch.manual_seed(0)
    torch.set_num_threads(1)

    def boxes_at(centres):
        sizes = low + torch.rand_like(centres) * (high - low)
        if oriented:
            return torch.cat((centres, sizes, torch.rand_like(sizes[..., :1]) * 1.5), -1)
        return xywh2xyxy(torch.cat((centres, sizes), -1))

    points, steps = make_anchors([torch.zeros(1, 1, 640 // s, 640 // s) for s in strides], strides)
    anchors = points * steps
    predicted, truth = boxes_at(anchors.repeat(16, 1, 1)), boxes_at(torch.rand(16, count, 2) * 640)
    labels, valid = torch.randint(10, (16, count, 1)).float(), torch.ones(16, count, 1)
    inputs = torch.rand(16, len(anchors), 10), predicted, anchors, labels, truth, valid, steps.flatten()
    assigner = (RotatedTaskAlignedAssigner if oriented else TaskAlignedAssigner)(10, 10, 0.5, 6.0, strides)
    assigner = SparseAssigner(assigner, strides) if sparse else assigner

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    slow = count > 100 and not sparse
    seconds = median_seconds(lambda: assigner(*inputs), repeats=1 if slow else 9, warmup=1)
    return seconds * 1000, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for case in CASES:
            stock, ours = (fresh.submit(measure, case, sparse).result() for sparse in (False, True))
            cells = [(f"{a:.0f}", f"{b:.0f}", f"{a / max(b, 1):.1f}x") for a, b in zip(stock, ours, strict=True)]
            rows.append([case, *cells[0], *cells[1]])
    print_table(["Batch of 16", "Stock ms", "Sparse ms", "Faster", "Stock MB", "Sparse MB", "Smaller"], rows)
