"""What TensorRT 11.5 accepts, from its published list (onnx-tensorrt, docs/operators.md)."""

from onnx import TensorProto, helper, numpy_helper

# The supported operators that ucda's students may need. Check the list before adding one.
OPERATORS = {
    *(
        "Abs",
        "Add",
        "ArgMax",
        "AveragePool",
        "BatchNormalization",
        "Cast",
        "CastLike",
        "Ceil",
        "Clip",
        "Concat",
    ),
    *("Constant", "ConstantOfShape", "Conv", "DequantizeLinear", "Div", "Equal", "Erf", "Expand", "Gather"),
    *("Gemm", "HardSigmoid", "HardSwish", "Identity", "LayerNormalization", "Less", "Log", "MatMul", "Max"),
    *(
        "MaxPool",
        "Min",
        "Mul",
        "Neg",
        "Pad",
        "QuantizeLinear",
        "Range",
        "ReduceMax",
        "ReduceMean",
        "ReduceSum",
    ),
    *(
        "Relu",
        "Reshape",
        "Resize",
        "Round",
        "Shape",
        "Sigmoid",
        "Slice",
        "Softmax",
        "Split",
        "Sqrt",
        "Squeeze",
    ),
    *("Sub", "Transpose", "Unsqueeze", "Where"),
}


def assert_tensorrt_accepts(model):
    initialisers = {tensor.name: tensor for tensor in model.graph.initializer}
    assert {node.domain for node in model.graph.node} == {""}
    assert {node.op_type for node in model.graph.node} - OPERATORS == set()
    for node in model.graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if "image" in node.input:  # uint8 is only an input or output type
            assert node.op_type in ("Cast", "Shape")
        if node.op_type == "Resize":
            assert attributes["mode"] in (b"nearest", b"linear")
            assert not attributes.get("antialias")
        if node.op_type.endswith("uantizeLinear"):
            zero_point = initialisers[node.input[2]]
            assert zero_point.data_type == TensorProto.INT8
            assert not numpy_helper.to_array(zero_point).any()
