"""Post-training quantization of an OpenVINO graph to INT8, for networks that find very small targets."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from smalltargets.runtimes.openvino_runtime import import_without_telemetry

_CONVOLUTION_TYPES = ("Convolution", "GroupConvolution")
_ATTENTION_TYPES = ("MatMul", "Multiply", "Subtract", "Divide", "Power", "ReduceMean", "ReduceMax", "Softmax")


def quantize_graph(graph: Any, inputs: Sequence[np.ndarray]) -> Any:
    """Quantize an `openvino.Model` with the activation ranges that the batches in `inputs` give."""
    nncf = import_without_telemetry("nncf", "int8")
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    nncf.set_log_level(logging.ERROR)
    advanced = nncf.AdvancedQuantizationParameters(
        activations_range_estimator_params=RangeEstimatorParametersSet.MINMAX,  # targets are the outliers
        overflow_fix=nncf.OverflowFix.ENABLE,  # without VNNI, products of 8-bit weights saturate
    )
    return nncf.quantize(
        graph,
        nncf.Dataset(inputs),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(inputs),
        ignored_scope=nncf.Scope(names=sorted(_find_float_names(graph)), validate=False),
        advanced_parameters=advanced,
    )


def _find_float_names(graph: Any) -> set[str]:
    """The operations that stay in floating point.

    They are the first convolution, since a faint target is under one INT8 step of the input; attention, whose squares
    and gates span too wide a range; and everything from the last convolutions on.
    """
    operations = graph.get_ordered_ops()
    convolutions = [op for op in operations if op.get_type_name() in _CONVOLUTION_TYPES]
    kept = [convolutions[0], *(op for op in convolutions if op.output(0).partial_shape[1] == 1)]
    kept += [op for op in operations if op.get_type_name() in _ATTENTION_TYPES]
    tail_ids = {result.get_instance_id() for result in graph.get_results()}
    for op in reversed(operations):
        if op.get_instance_id() in tail_ids:
            kept.append(op)
            if op.get_type_name() not in (*_CONVOLUTION_TYPES, "ShapeOf"):
                tail_ids |= {value.get_node().get_instance_id() for value in op.input_values()}
    return {op.get_friendly_name() for op in kept}
