"""Scores as text."""

from collections.abc import Mapping
from typing import Any


def format_score(score: Mapping[str, Any]) -> str:
    metrics = {key: value for key, value in score.items() if value is None or isinstance(value, float)}
    classes: dict[str, float] = next((value for value in score.values() if isinstance(value, dict)), {})
    width = max(map(len, [*metrics, *classes]))

    def format_lines(values: Mapping[str, float | None]) -> list[str]:
        return [f"  {key:{width}} {'-' if value is None else f'{value:.2f}':>7}" for key, value in values.items()]

    counts = [f"{value} {key.replace('_', ' ')}" for key, value in score.items() if isinstance(value, int)]
    by_class = ["AP by class", *format_lines(classes)] if classes else []
    return "\n".join([", ".join([score["protocol"], *counts]), *format_lines(metrics), *by_class])
