"""The kinds of torch's autograd nodes, by the names that `operation_of` gives them.

The names are torch's own business, and a node that is of no kind here gets the general treatment.
"""


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The result holds the entries of the operand: in their flat order, or in another.
RESHAPES = _named("Alias Clone ReshapeAlias Squeeze UnsafeView Unsqueeze View")
TRANSPOSES = _named("Permute T Transpose")

# Each entry of the result comes from the same entry of each operand, after broadcasting.
ARITHMETIC = _named("Add Div Mul Neg Pow Reciprocal Rsub Sub ToCopy")
ACTIVATIONS = _named("Cos Elu Exp Gelu LeakyRelu LogSigmoid Relu Sigmoid Silu Sin Softplus Tanh")
ELEMENTWISE = (ARITHMETIC | ACTIVATIONS) | _named("""
    Abs Acos Acosh Addcdiv Addcmul Asin Asinh Atan Atan2 Atanh Ceil Celu Clamp ClampMax ClampMin
    Copysign Cosh Deg2Rad Digamma EluBackward Erf Erfc Erfinv Exp2 Expm1 Floor Fmax Fmin Fmod Frac
    GeluBackward Hardshrink Hardsigmoid Hardswish Hardtanh HardtanhBackward Hypot LeakyReluBackward
    Lerp Lgamma Log Log10 Log1P Log2 LogSigmoidBackward Logaddexp Logit MaskedFill Maximum Minimum
    Mish NanToNum Polygamma Rad2Deg Remainder Round Rsqrt Sgn SigmoidBackward Sign Sinc Sinh
    SoftplusBackward Softshrink Sqrt Tan TanhBackward Threshold ThresholdBackward Tril Triu Trunc
    Where Xlogy torch::autograd::CopyBackwards
""")
# The same, and then perhaps a sum or a mean of everything.
LOSSES = _named("""
    HuberLoss HuberLossBackward MseLoss MseLossBackward SmoothL1Loss SmoothL1LossBackward
""")

# Entries are mixed only along the saved `dim`.
ALONG_DIMS = _named("""
    Amax Amin Cumprod Cumsum LinalgCross LinalgVectorNorm LogSoftmax LogSoftmaxBackwardData
    Logcumsumexp Logsumexp Max Mean Min Nansum Norm Prod Softmax SoftmaxBackwardData Sort Std
    StdMean Sum Topk Var VarMean
""")

# Entries are mixed only within each matrix of a batch.
DECOMPOSITIONS = _named("""
    LinalgCholeskyEx LinalgDet LinalgEigh LinalgInvEx LinalgLu LinalgLuFactorEx LinalgMatrixExp
    LinalgQr LinalgSlogdet LinalgSvd LuUnpack
""")
SOLVES = _named("CholeskySolve LinalgLuSolve LinalgSolveEx LinalgSolveTriangular")
# With the position of the left factor among the operands, and the names of both factors.
PRODUCTS = {
    "Mm": (0, "self", "mat2"),
    "Bmm": (0, "self", "mat2"),
    "Mv": (0, "self", "vec"),
    "Addmm": (1, "mat1", "mat2"),
    "Addmv": (1, "mat", "vec"),
}

# The backward step never writes into its cotangent, so under `vmap` that need not be batched.
OUT_OF_PLACE = frozenset().union(
    *(RESHAPES, TRANSPOSES, ARITHMETIC, ACTIVATIONS, PRODUCTS),
    _named("Cat Convolution Expand Gather Mean Select Slice Stack Sum"),
)
