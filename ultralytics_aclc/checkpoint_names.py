"""Imported as `ultralytics.nn.modules.aclc`, where checkpoints look for our classes. A name here is never removed."""

from ultralytics_aclc.assigner import SparseAssigner
from ultralytics_aclc.box_loss import BoxLoss
from ultralytics_aclc.folding import AddBranches, BinMean, FoldedCAFGM
from ultralytics_aclc.layers import CAFGM, CEM, LCM, GhostBottleneck, SimAM

__all__ = [
    "CAFGM",
    "CEM",
    "LCM",
    "AddBranches",
    "BinMean",
    "BoxLoss",
    "FoldedCAFGM",
    "GhostBottleneck",
    "SimAM",
    "SparseAssigner",
]
