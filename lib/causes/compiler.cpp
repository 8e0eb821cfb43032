#include "causes/compiler.h"

#include "causes/causes.h"

namespace nanhunt {
namespace {

constexpr const char* kNoCompiler = "the replay has no compiler";

// In the order of OptimisationKind.
constexpr std::array<std::string_view, 7> kWhatIfNames = {
    "drop a rounding",       "compute a value twice",  "fuse a multiply-add",
    "compute a value twice", "regroup the arithmetic", "multiply by a reciprocal",
    "keep a rounding"};

std::string what_if_name(OptimisationKind kind) {
  return name_in(kWhatIfNames, kind);
}

std::optional<Frame> call_of(const Trace& trace, const Region& region) {
  const Frame* frame = trace.location_in(region.stack);
  return frame == nullptr ? std::nullopt : std::optional(*frame);
}

std::string name_and_location(const Trace& trace, const Region& region) {
  const std::optional<Frame> call = call_of(trace, region);
  return cat("`", region.name, "`", call ? " (" + short_location(*call) + ")" : "");
}

// What the what-if changes at the op that reads the value, and at the op that makes it.
std::pair<std::string, std::string> labels_of(const Trace& trace, const Optimisation& change) {
  using enum OptimisationKind;
  const Frame* made = trace.location(change.source.op);
  const Frame* read = trace.location(change.reader.op);
  const bool share_line =
      made != nullptr && read != nullptr && made->file == read->file && made->line == read->line;
  const std::string source =
      share_line ? trace.site(change.source.op).name : op_and_location(trace, change.source.op);
  const std::string& reader = trace.site(change.reader.op).name;
  const std::string_view type =
      info(trace.body(change.source.op)->type(change.source.slot).dtype).name;
  const std::string rounds = cat("op by op, this is rounded to ", type);
  switch (change.kind) {
    case DropRounding:
      return {cat("compiled, ", reader, " may read ", source, " without its rounding to ", type),
              rounds};
    case RecomputeUnrounded:
      return {cat("compiled, the backward pass may compute ", source,
                  " again, without its rounding to ", type),
              rounds};
    case FuseMultiplyAdd:
      return {cat("compiled, ", reader, " may take the product of ", source, " unrounded"), rounds};
    case RecomputeFused:
      return {cat("compiled, ", source, " may be computed again for ", reader,
                  ", with its multiply-add fused"),
              "op by op, all that read this get the same bits"};
    case Regroup:
      return {cat("compiled, this ", reader, " and the ", source,
                  " before it may be done in another order"),
              "op by op, this comes first"};
    case Reciprocal:
      return {"compiled, this may become a product with the divisor's rounded reciprocal", ""};
    case KeepRounding:
      break;
  }
  return {cat("compiled, ", reader, " may round a step on the way to ",
              info(trace.type(trace.results(change.reader.op).front().view).dtype).name),
          ""};
}

// How to keep the compiler from making the change. A barrier is not always enough: on the CPU, XLA
// fuses a multiply-add across one, and TensorFlow's has no gradient. A `where` always works.
std::string keeping_out(const Trace& trace, const Optimisation& change) {
  using enum OptimisationKind;
  const std::string& framework = trace.summary.framework;
  if (framework == "pytorch") {
    return cat(
        "Keep ", op_and_location(trace, change.source.op),
        " out of the compiler: move its line into a function under `@torch.compiler.disable`");
  }
  if (change.kind == KeepRounding) {
    return cat("Compute ", op_and_location(trace, change.source.op), " in float32");
  }
  if (framework != "jax" && framework != "tensorflow") {
    return cat("Keep ", op_and_location(trace, change.source.op), " out of the compiler");
  }
  const bool is_jax = framework == "jax";
  if (change.kind == Reciprocal) {
    return cat("Hide the divisor from the compiler: divide x by `",
               is_jax ? "jax.lax.optimization_barrier(jnp.full_like(x, divisor))"
                      : "tf.where(tf.math.is_nan(x), x, divisor)",
               "`");
  }
  const bool fuses = change.kind == FuseMultiplyAdd || change.kind == RecomputeFused;
  const char* hidden = !is_jax ? "tf.where(x == x, x, float('nan'))"
                       : fuses ? "jnp.where(x == x, x, jnp.nan)"
                               : "jax.lax.optimization_barrier(x)";
  const std::string value =
      fuses ? "each product x in " + op_and_location(trace, change.kind == FuseMultiplyAdd
                                                                ? change.reader.op
                                                                : change.source.op)
            : "the result x of " + op_and_location(trace, change.source.op);
  return cat("Hide ", value, " from the compiler: write `", hidden, "` in its place");
}

std::string without_compiler(const Trace& trace, const Region& region) {
  const std::string& framework = trace.summary.framework;
  const char* how = framework == "pytorch"      ? "without `torch.compile`"
                    : framework == "jax"        ? "under `jax.disable_jit()`"
                    : framework != "tensorflow" ? "without its compiler"
                    : region.compiler == "xla"  ? "with `jit_compile=False`, or else eagerly"
                                                : "eagerly";
  return cat("Run `", region.name, "` ", how);
}

std::string first_result_note(const Trace& trace, const CompiledFailure& failure,
                              const Region& region) {
  const CompiledResult& first = *failure.bad.front();
  return cat("with ", name_and_location(trace, region), " compiled by ", region.compiler,
             ", the first bad result is `", first.name, "` (", to_string(first.recorded),
             "); with its ops run one by one, that is finite");
}

void state_reproduction(const Trace& trace, const CompiledFailure& failure,
                        const Reproduction& search, Finding& finding, Origin& origin) {
  const Optimisation& change = search.optimisations.front();
  const auto [at_reader, at_source] = labels_of(trace, change);
  origin.label = at_reader;
  origin.location = trace.full_location(change.reader.op);
  origin.confirmed = {true, ""};
  finding.fix.summary = keeping_out(trace, change);
  finding.fix.location = trace.full_location(change.source.op);
  if (finding.fix.location && change.source.op != change.reader.op) {
    finding.related.push_back({"source", *finding.fix.location, at_source});
  }
  if (trace.regions[trace.site(change.reader.op).region].compiler == "inductor" &&
      change.kind <= OptimisationKind::RecomputeUnrounded) {
    finding.advice =
        "Or keep all roundings, with `torch._inductor.config.emulate_precision_casts = True`";
  }
  const int64_t count = std::ssize(failure.bad);
  finding.notes.push_back(
      cat("one what-if reproduces it: ", what_if_name(change.kind), ", here",
          search.other_places > 0 ? " and in " + counted(search.other_places, "earlier place") : "",
          count == 1 ? "; the same result goes" : cat("; the same ", count, " results go"), " bad",
          search.has_same_counts ? ", with the same counts" : ", though with other counts"));
  finding.details["what_if"] = what_if_name(change.kind);
}

void state_no_reproduction(const Trace& trace, const CompiledFailure& failure,
                           const Reproduction* search, Finding& finding, Origin& origin) {
  const Region& region = trace.regions[failure.regions.front()];
  origin.label =
      cat("compiled by ", region.compiler, ", `", region.name, "` gives other values than its ops");
  origin.location = call_of(trace, region);
  origin.confirmed = {
      std::nullopt, search == nullptr ? "what-ifs need a full replay" : "no what-if reproduces it"};
  finding.fix.summary = without_compiler(trace, region);
  finding.fix.location = origin.location;
  finding.advice =
      "To find the place, compile only a part of it at a time. Try another release of the compiler "
      "too: the fault may be its own";
  std::vector<std::string> tried;
  for (size_t i = 0; search != nullptr && i < search->tried.size(); ++i) {
    if (const std::string name = what_if_name(search->tried[i]);
        std::ranges::count(tried, name) == 0) {
      tried.push_back(name);
    }
  }
  finding.notes.push_back(cat(origin.confirmed.reason, tried.empty() ? "" : "; tried: ",
                              tried.empty() ? "" : listed(tried)));
  if (search != nullptr) {
    finding.details["what_if"] = "none";
  }
  std::vector<std::string> earlier;
  for (const int other : std::span(failure.regions).subspan(1)) {
    earlier.push_back(name_and_location(trace, trace.regions[other]));
  }
  if (!earlier.empty()) {
    finding.notes.push_back("it also follows from the compiled " + listed(earlier));
  }
}

}  // namespace

void blame_compiler(const Trace& trace, const CompiledFailure& failure, const Reproduction* search,
                    Finding& finding) {
  const bool is_reproduced = search != nullptr && !search->optimisations.empty();
  const Region& region =
      trace.regions[is_reproduced ? trace.site(search->optimisations.front().reader.op).region
                                  : failure.regions.front()];
  const Diagnosis diagnosis{&info(CauseId::KernelMismatch),
                            {{.headline = "the step fails only when it is compiled",
                              .label = finding.label,
                              .notes = {first_result_note(trace, failure, region)},
                              .details = {{"region", region.name},
                                          {"compiler", region.compiler},
                                          {"first_bad_result", failure.bad.front()->name}}},
                             {}}};
  diagnosis.state(finding);
  finding.confirmed = finding.fix.verified = {std::nullopt, kNoCompiler};
  Origin origin;
  origin.kind = OriginKind::Compiler;
  origin.name = region.name;
  if (is_reproduced) {
    state_reproduction(trace, failure, *search, finding, origin);
  } else {
    state_no_reproduction(trace, failure, search, finding, origin);
  }
  if (search != nullptr) {
    finding.details["replays"] = static_cast<double>(search->replays);
  }
  finding.origin = std::move(origin);
}

}  // namespace nanhunt
