"""Scores of detections against a split. Figures are percentages, and every score names its protocol."""

from smalltargets.scoring.coco import score_coco
from smalltargets.scoring.dota import score_dota
from smalltargets.scoring.report import format_score
from smalltargets.scoring.results import score_files
from smalltargets.scoring.visdrone import score_visdrone

__all__ = ["format_score", "score_coco", "score_dota", "score_files", "score_visdrone"]
