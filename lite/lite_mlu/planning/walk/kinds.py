"""ONNX's operators, by how their results depend on their inputs."""

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# Each element of the result comes from the same place in each input, which may be broadcast.
ELEMENTWISE = frozenset(
    " ".join(
        [
            *COMPARISONS,
            "Not And Or Xor Where IsNaN IsInf Identity Cast",
            "Add Sub Mul Div Mod Pow Neg Abs Sign Min Max Sum Clip Floor Ceil Round Reciprocal",
            "Sqrt Exp Log Erf Sin Cos Tanh Sigmoid Relu Gelu",
        ]
    ).split()
)
