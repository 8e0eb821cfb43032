// The table of primitives. The enum Primitive, its PrimitiveInfo rows and the dispatch to functors
// are all made from it. A file that includes it defines these two macros first:
//
//   ELEMENT(Id, name, argument count, types, type rule, maths)
//     Applies functors::Id of kernels/functors.h to each element.
//   PRIMITIVE(Id, name, family, fewest arguments, most arguments, types, type rule,
//             reads, raises, maths)
//     Any other primitive.
//
// primitive.h explains the columns. The order of the rows means nothing: traces store the names.

PRIMITIVE(Constant, "constant", Source, 0, 0, kAnyType, source_type,
          Reads::Nothing, Raises::Never, {})
PRIMITIVE(Iota, "iota", Source, 0, 0, kAnyType, source_type,
          Reads::Nothing, Raises::Never, {.bounds = {0}})

ELEMENT(Neg, "neg", 1, kNumbers, same_type, {})
ELEMENT(Abs, "abs", 1, kNumbers, real_type, {})
ELEMENT(Sign, "sign", 1, kFloats | kIntegers, same_type, {.bounds = {-1, 1}})
ELEMENT(Floor, "floor", 1, kFloats, same_type, {})
ELEMENT(Ceil, "ceil", 1, kFloats, same_type, {})
ELEMENT(Trunc, "trunc", 1, kFloats, same_type, {})
ELEMENT(Round, "round", 1, kFloats, same_type, {})
ELEMENT(Exp, "exp", 1, kInexact, same_type, {.overflow = Exponential})
ELEMENT(Expm1, "expm1", 1, kFloats, same_type, {.overflow = Exponential})
ELEMENT(Sinh, "sinh", 1, kFloats, same_type, {.overflow = Exponential})
ELEMENT(Cosh, "cosh", 1, kFloats, same_type, {.overflow = Exponential, .bounds = {1}})
ELEMENT(Log, "log", 1, kInexact, same_type,
        {.low = 0, .pole = 0, .singular = true, .domain = "positive numbers"})
ELEMENT(Log1p, "log1p", 1, kFloats, same_type,
        {.low = -1, .singular = true, .domain = "numbers above -1"})
ELEMENT(Sqrt, "sqrt", 1, kInexact, same_type,
        {.low = 0, .singular = true, .domain = "numbers that are not negative"})
ELEMENT(Rsqrt, "rsqrt", 1, kFloats, same_type,
        {.low = 0, .pole = 0, .singular = true, .domain = "positive numbers"})
ELEMENT(Cbrt, "cbrt", 1, kFloats, same_type, {.singular = true})
ELEMENT(Asinh, "asinh", 1, kFloats, same_type, {})
ELEMENT(Sin, "sin", 1, kFloats, same_type, {.bounds = {-1, 1}})
ELEMENT(Cos, "cos", 1, kFloats, same_type, {.bounds = {-1, 1}})
ELEMENT(Tan, "tan", 1, kFloats, same_type, {})
ELEMENT(Asin, "asin", 1, kFloats, same_type,
        {.low = -1, .high = 1, .singular = true, .domain = "[-1, 1]"})
ELEMENT(Acos, "acos", 1, kFloats, same_type,
        {.low = -1, .high = 1, .singular = true, .domain = "[-1, 1]"})
ELEMENT(Acosh, "acosh", 1, kFloats, same_type,
        {.low = 1, .singular = true, .domain = "numbers from 1 up"})
ELEMENT(Atanh, "atanh", 1, kFloats, same_type,
        {.low = -1, .high = 1, .singular = true, .domain = "numbers strictly between -1 and 1"})
ELEMENT(Erfinv, "erfinv", 1, kFloats, same_type,
        {.low = -1, .high = 1, .singular = true, .domain = "numbers strictly between -1 and 1"})
ELEMENT(Atan, "atan", 1, kFloats, same_type, {})
ELEMENT(Tanh, "tanh", 1, kFloats, same_type, {.bounds = {-1, 1, kOpen}})
ELEMENT(Logistic, "logistic", 1, kFloats, same_type, {.bounds = {0, 1, kOpen}})
ELEMENT(Erf, "erf", 1, kFloats, same_type, {.bounds = {-1, 1, kOpen}})
ELEMENT(Erfc, "erfc", 1, kFloats, same_type, {.bounds = {0, 2, kOpen}})
ELEMENT(Lgamma, "lgamma", 1, kFloats, same_type,
        {.overflow = OffPole, .low = 0, .singular = true,
         .domain = "numbers other than 0 and the negative integers"})
ELEMENT(Digamma, "digamma", 1, kFloats, same_type,
        {.overflow = OffPole, .low = 0, .singular = true,
         .domain = "numbers other than 0 and the negative integers"})
ELEMENT(IsFinite, "is_finite", 1, kFloats, bool_type, {})
ELEMENT(Signbit, "signbit", 1, kFloats, bool_type, {})
ELEMENT(Not, "not", 1, kIntegers | kBools, same_type, {})
ELEMENT(Real, "real", 1, kComplexes, real_type, {})
ELEMENT(Imag, "imag", 1, kComplexes, real_type, {})
ELEMENT(Complex, "complex", 2, kFloats, complex_type, {})
ELEMENT(Add, "add", 2, kNumbers, same_type, {.overflow = Arithmetic})
ELEMENT(Sub, "sub", 2, kNumbers, same_type, {.overflow = Arithmetic})
ELEMENT(Mul, "mul", 2, kNumbers, same_type, {.overflow = Arithmetic})
ELEMENT(Div, "div", 2, kNumbers, same_type, {.overflow = OffPole, .pole = 1, .singular = true})
ELEMENT(Rem, "rem", 2, kFloats | kIntegers, same_type, {.pole = 1})
ELEMENT(Pow, "pow", 2, kFloats | kIntegers, same_type,
        {.overflow = OffPole, .low = 0, .pole = 0, .singular = true,
         .domain = "whole exponents if the base is negative"})
ELEMENT(Max, "max", 2, kOrdered, same_type, {})
ELEMENT(Min, "min", 2, kOrdered, same_type, {})
ELEMENT(Atan2, "atan2", 2, kFloats, same_type, {.singular = true})
ELEMENT(Nextafter, "nextafter", 2, kFloats, same_type, {})
ELEMENT(Hypot, "hypot", 2, kFloats, same_type,
        {.overflow = Arithmetic, .singular = true, .bounds = {0}})
ELEMENT(And, "and", 2, kIntegers | kBools, same_type, {})
ELEMENT(Or, "or", 2, kIntegers | kBools, same_type, {})
ELEMENT(Xor, "xor", 2, kIntegers | kBools, same_type, {})
ELEMENT(Shl, "shl", 2, kIntegers, same_type, {})
ELEMENT(Shr, "shr", 2, kIntegers, same_type, {})
ELEMENT(Eq, "eq", 2, kAnyType, bool_type, {})
ELEMENT(Ne, "ne", 2, kAnyType, bool_type, {})
ELEMENT(Lt, "lt", 2, kOrdered, bool_type, {})
ELEMENT(Le, "le", 2, kOrdered, bool_type, {})
ELEMENT(Gt, "gt", 2, kOrdered, bool_type, {})
ELEMENT(Ge, "ge", 2, kOrdered, bool_type, {})

PRIMITIVE(Select, "select", Element, 3, 3, kBools, select_type, Reads::Chosen, Raises::Never, {})
PRIMITIVE(Convert, "convert", Element, 1, 1, kAnyType, convert_type,
          Reads::Same, Raises::Never, {.overflow = Arithmetic})

PRIMITIVE(View, "view", Move, 1, 1, kAnyType, view_type, Reads::Strided, Raises::Never, {})
PRIMITIVE(Fold, "fold", Move, 1, 1, kNumbers, fold_type,
          Reads::Folded, Raises::Never, {.overflow = Arithmetic})
PRIMITIVE(Bitcast, "bitcast", Move, 1, 1, kAnyType, bitcast_type, Reads::Bytes, Raises::Never, {})
PRIMITIVE(Concat, "concat", Move, 1, kMany, kAnyType, concat_type, Reads::Joined, Raises::Never, {})
PRIMITIVE(Pad, "pad", Move, 2, 2, kAnyType, pad_type, Reads::Padded, Raises::Never, {})
PRIMITIVE(Gather, "gather", Move, 2, kMany, kAnyType, gather_type,
          Reads::Indexed, Raises::OnBadIndex, {})
PRIMITIVE(Scatter, "scatter", Move, 3, kMany, kAnyType, scatter_type,
          Reads::Indexed, Raises::OnBadIndex, {.overflow = BySumOrProduct})
PRIMITIVE(Nonzero, "nonzero", Move, 1, 1, kBools, nonzero_type,
          Reads::Found, Raises::Sometimes, {.bounds = {0}})

PRIMITIVE(Reduce, "reduce", Axes, 1, 1, kAnyType, reduce_type,
          Reads::Reduced, Raises::Never, {.overflow = BySumOrProduct})
PRIMITIVE(ArgReduce, "arg_reduce", Axes, 1, 1, kOrdered, arg_reduce_type,
          Reads::Reduced, Raises::Never, {.bounds = {0}})
PRIMITIVE(Scan, "scan", Axes, 1, 1, kAnyType, scan_type,
          Reads::Prefix, Raises::Never, {.overflow = BySumOrProduct})
PRIMITIVE(Argsort, "argsort", Axes, 1, 1, kOrdered, argsort_type,
          Reads::Axis, Raises::Never, {.bounds = {0}})

PRIMITIVE(Dot, "dot", Product, 2, 2, kNumbers, dot_type,
          Reads::RowOrColumn, Raises::Never, {.overflow = Arithmetic})
PRIMITIVE(Conv, "conv", Product, 2, 2, kFloats, conv_type,
          Reads::Window, Raises::Never, {.overflow = Arithmetic})
PRIMITIVE(ConvInputGrad, "conv_input_grad", Product, 2, 2, kFloats, conv_input_grad_type,
          Reads::Window, Raises::Never, {.overflow = Arithmetic})
PRIMITIVE(ConvWeightGrad, "conv_weight_grad", Product, 2, 2, kFloats, conv_weight_grad_type,
          Reads::Window, Raises::Never, {.overflow = Arithmetic})

PRIMITIVE(Cholesky, "cholesky", Matrix, 1, 1, kInexact, cholesky_type,
          Reads::Matrix, Raises::Never, {})
PRIMITIVE(TriangularSolve, "triangular_solve", Matrix, 2, 2, kInexact, solve_type,
          Reads::Matrix, Raises::Never, {})
PRIMITIVE(Lu, "lu", Matrix, 1, 1, kInexact, lu_type, Reads::Matrix, Raises::Never, {})
PRIMITIVE(Qr, "qr", Matrix, 1, 1, kInexact, qr_type, Reads::Matrix, Raises::Never, {})
PRIMITIVE(Eigh, "eigh", Matrix, 1, 1, kInexact, eigh_type, Reads::Matrix, Raises::Never, {})
PRIMITIVE(Svd, "svd", Matrix, 1, 1, kInexact, svd_type, Reads::Matrix, Raises::Never, {})

PRIMITIVE(CtcLoss, "ctc_loss", Sequence, 4, 4, kFloats, ctc_type,
          Reads::Sample, Raises::Sometimes, {})
PRIMITIVE(CtcLossGrad, "ctc_loss_grad", Sequence, 4, 4, kFloats, ctc_type,
          Reads::Sample, Raises::Sometimes, {})
PRIMITIVE(Fft, "fft", Sequence, 1, 1, kComplexes, fft_type, Reads::LastAxis, Raises::Never, {})

PRIMITIVE(Check, "check", Check, 1, 1, kBools, same_type, Reads::Same, Raises::Sometimes, {})

#undef ELEMENT
#undef PRIMITIVE
