"""Groups of op types that several modules treat alike."""

STATEFUL_DRAWS = frozenset(
    {
        *("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"),
        *("ParameterizedTruncatedNormal", "RandomGamma", "RandomPoissonV2", "RandomShuffle"),
        *("Multinomial", "SampleDistortedBoundingBoxV2", "UniformCandidateSampler"),
        *("LogUniformCandidateSampler", "FixedUnigramCandidateSampler"),
    }
)
# The attributes that name the functions which an op runs.
CALLEES = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
}
DATASET_LOOP_CALLEES = {
    "ScanDataset": ("f",),
    "TakeWhileDataset": ("predicate",),
    "ReduceDataset": ("f",),
}
_WRITE_PREFIXES = (
    *("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter", "ResourceCountUpTo"),
    *("ResourceStridedSliceAssign", "RngReadAndSkip", "RngSkip", "StatefulRandom"),
    *("StatefulStandard", "StatefulUniform", "StatefulTruncated"),
)
# Ops that print or write files, which a re-run must skip.
OUTPUT_PREFIXES = (
    *("Print", "Write", "Save", "Flush", "ImportEvent", "MergeV2Checkpoints"),
    *("CreateSummaryFileWriter", "CloseSummaryWriter"),
)
FINITENESS_TESTS = frozenset({"IsFinite", "IsNan", "IsInf"})
COMPARISONS = frozenset({"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"})


def writes_variable(kind: str) -> bool:
    return kind.startswith(_WRITE_PREFIXES)
