"""Builders of ONNX models with branches and loops."""

import onnx
from onnx import helper, numpy_helper

F32, I64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


def graph(net, body, **inputs):
    """What `body` adds to the net, as a subgraph. Inputs are element types, or whole types."""
    start = len(net.nodes)
    results = [net.Identity(name) for name in body(*inputs)]
    nodes = net.nodes[start:]
    # Names come from the count of nodes, so stand-ins keep the places.
    net.nodes[start:] = [
        helper.make_node("Constant", [], [f"{n.name}_"], value_int=0) for n in nodes
    ]
    declared = [
        helper.make_tensor_value_info(name, kind, None if kind == F32 else [])
        if isinstance(kind, int)
        else helper.make_value_info(name, kind)
        for name, kind in inputs.items()
    ]
    return helper.make_graph(
        nodes, "body", declared, [onnx.ValueInfoProto(name=n) for n in results]
    )


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    return model


def loop(signature, initial, carried, results, body, after="", **constants):
    return parsed(
        f"""g {signature} {{
            {results[0]} = Loop (n, "", {initial}) <body = round (int64 i, bool on, {carried})
                => (bool again, {results[1]}) {{ again = Identity (on) {body} }}>
            {after}
        }}""",
        **constants,
    )
