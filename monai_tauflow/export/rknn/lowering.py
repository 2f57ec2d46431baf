"""A tile graph, rewritten for one tile into equal operators that the RK3588's NPU takes.

The toolkit hands anything else to the board's CPU, at the price of two copies each time. What it takes was found by
building with version 2.5.0; its list of operators promises more.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto, helper, numpy_helper


def lower(tile_graph: onnx.ModelProto, shape: Sequence[int]) -> onnx.ModelProto:
    """The same function of one tile of `shape`, (C, height, width)."""
    model = _fold(tile_graph, shape)
    rewriter = _Rewriter(model.graph)
    for node in model.graph.node:
        rewriter.visit(node)
    nodes = _needed(rewriter.nodes, model.graph.output[0].name)
    used = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in model.graph.initializer if tensor.name in used]
    graph = helper.make_graph(nodes, "tile", model.graph.input, model.graph.output, constants)
    return helper.make_model(graph, ir_version=tile_graph.ir_version, opset_imports=tile_graph.opset_import)


def _fold(tile_graph: onnx.ModelProto, shape: Sequence[int]) -> onnx.ModelProto:
    """With every size fixed, what follows from the sizes is a constant, and every tensor's shape is known."""
    model = onnx.ModelProto()
    model.CopyFrom(tile_graph)
    for dim, length in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, *shape), strict=True):
        dim.dim_value = length
    model.graph.output[0].type.tensor_type.ClearField("shape")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        # That fusion would rename tensors, whose names say which part of the network they belong to.
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
        model = onnx.load(options.optimized_model_filepath)
    del model.opset_import[:]  # ONNX Runtime lists every domain that it knows
    model.opset_import.extend(tile_graph.opset_import)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)


def _needed(nodes: Sequence[NodeProto], output: str) -> list[NodeProto]:
    wanted, kept = {output}, []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


class _Rewriter:
    """Collects `nodes`. A rule adds the nodes that stand in for one and returns their result, or returns None."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.stem = graph, ""
        self.nodes: list[NodeProto] = []
        self.makers = {name: node for node in graph.node for name in node.output}
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.shapes = {name: list(value.shape) for name, value in self.constants.items()}
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]

    def visit(self, node: NodeProto) -> None:
        rules = {
            "Sub": self.softplus,
            "MaxPool": self.subsample,
            "Reshape": self.shuffle,
            "ReduceSum": self.over_channels,
            "ReduceMean": self.over_channels,
            "MatMul": self.pool,
            "Div": self.divide,
        }
        self.stem = node.output[0]
        if node.op_type in rules and rules[node.op_type](node):
            self.nodes[-1].output[0] = node.output[0]
        else:
            self.nodes.append(node)

    def add(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        name = f"{self.stem}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else f"{name}_{index}" for index, value in enumerate(inputs)]
        for value, given in zip(inputs, names, strict=True):
            if not isinstance(value, str):
                self.graph.initializer.append(numpy_helper.from_array(value, given))
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", x, np.array(shape, np.int64))

    def before(self, x: str, *kinds: str) -> str | None:
        """The tensor from which `x` is made by these operators, the last one first."""
        for kind in kinds:
            if x not in self.makers or self.makers[x].op_type != kind:
                return None
            x = self.makers[x].input[0]
        return x

    def softplus(self, node: NodeProto) -> str | None:
        """`time_constant` spells it out for ONNX Runtime, with a logarithm. The NPU has Softplus, on four axes."""
        x = self.before(node.input[0], "Relu")
        if x is None or x != self.before(node.input[1], "Log", "Sigmoid", "Abs"):
            return None
        return self.reshape(self.add("Softplus", self.reshape(x, [-1, *self.shapes[x][-3:]])), self.shapes[x])

    def subsample(self, node: NodeProto) -> str | None:
        """Only a dense convolution reads the image as it arrives. For anything else, the toolkit first copies it."""
        given = {attribute.name: list(attribute.ints) for attribute in node.attribute}
        if given["kernel_shape"] != [1, 1]:
            return None
        identity = np.eye(self.shapes[node.input[0]][1], dtype=np.float32)[:, :, None, None]
        return self.add("Conv", node.input[0], identity, kernel_shape=[1, 1], strides=given["strides"])

    def shuffle(self, node: NodeProto) -> str | None:
        """`pixel_shuffle` spells it out for ONNX Runtime, with two transposes. The NPU has DepthToSpace."""
        if (x := self.before(node.input[0], "Transpose", "Reshape", "Transpose", "Reshape")) is None:
            return None
        return self.add("DepthToSpace", x, blocksize=self.shapes[node.output[0]][-1] // self.shapes[x][-1], mode="CRD")

    def over_channels(self, node: NodeProto) -> str | None:
        """A sum or mean over a map's channels is a convolution, and one over the groups of maps is additions."""
        x, shape = node.input[0], self.shapes[node.input[0]]
        given = [attribute.ints for attribute in node.attribute if attribute.name == "axes"]
        axes = list(self.constants[node.input[1]] if len(node.input) > 1 else given[0] if given else [])
        if axes != [1] or shape[0] != 1:
            return None
        if len(shape) == 4:
            weights = np.full((1, shape[1], 1, 1), 1 / shape[1] if node.op_type == "ReduceMean" else 1, np.float32)
            total = self.add("Conv", x, weights, kernel_shape=[1, 1])
        elif len(shape) == 5 and node.op_type == "ReduceSum":
            maps = self.reshape(x, shape[1:])
            total, *others = (self.part(maps, 0, index, index + 1) for index in range(shape[1]))
            for other in others:
                total = self.add("Add", total, other)
        else:
            return None
        return self.reshape(total, self.shapes[node.output[0]])

    def part(self, x: str, axis: int, start: int, end: int) -> str:
        return self.add("Slice", x, *np.array([[start], [end], [axis]], np.int64))

    def pool(self, node: NodeProto) -> str | None:
        """The product of two flattened maps is the pooling of one under each channel of the other."""
        masks, x = self.before(node.input[0], "Reshape"), self.before(node.input[1], "Transpose", "Reshape")
        if masks is None or x is None or len(self.shapes[x]) != 4:
            return None
        (batch, channels, *grid), groups = self.shapes[x], self.shapes[masks][1]
        if (
            batch != 1
            or self.shapes[masks] != [1, groups, *grid]
            or self.shapes[node.output[0]] != [1, groups, channels]
        ):
            return None
        products = (self.add("Mul", x, self.part(masks, 1, index, index + 1)) for index in range(groups))
        columns = self.add("Concat", *(self.add("GlobalAveragePool", product) for product in products), axis=3)
        means = self.add("Transpose", self.reshape(columns, [1, channels, groups]), perm=[0, 2, 1])
        return self.add("Mul", means, np.array(grid[0] * grid[1], np.float32))

    def divide(self, node: NodeProto) -> str | None:
        """The NPU divides maps, but not vectors, so each becomes a map of two pixels."""
        shape = self.shapes[node.output[0]]
        if len(shape) != 2 or any(self.shapes[name] != shape or name in self.constants for name in node.input):
            return None
        columns = (self.reshape(name, [*shape, 1, 1]) for name in node.input)
        quotient = self.add("Div", *(self.add("Concat", column, column, axis=3) for column in columns))
        return self.reshape(self.part(quotient, 3, 0, 1), shape)
