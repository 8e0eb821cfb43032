#include "trace/graph_reading.h"

#include "trace/statement_json.h"

namespace nanhunt {
namespace {

using Statements = std::vector<std::shared_ptr<const Statement>>;

Frame parse_frame(const Fields& fields, const Statements& statements) {
  Frame frame{fields.text("file"), fields.integer("line"), fields.optional_text("function"),
              fields.optional_text("code")};
  const Shape columns = fields.integers("columns");
  if (columns.size() == 2 && columns[0] >= 0 && columns[0] < columns[1] &&
      columns[0] < std::ssize(frame.code)) {
    frame.begin = columns[0];
    frame.end = std::min<int64_t>(columns[1], std::ssize(frame.code));
  }
  frame.user = fields.flag("user", true);
  if (fields.has("statement")) {
    const int number = fields.index("statement");
    require(number >= 0 && number < std::ssize(statements), "there is no statement ", number);
    frame.statement = statements[number];
    for (const Json& entry : fields.list("calls")) {
      const int call = frame.calls.emplace_back(as_index(entry, "calls"));
      require(call >= 0 && call < std::ssize(frame.statement->expressions),
              "there is no expression ", call);
    }
  }
  return frame;
}

Site parse_site(const Fields& fields) {
  std::vector<Mapping> maps;
  for (const Json& entry : fields.list("maps")) {
    const Fields map(entry, "an entry of 'maps'");
    maps.push_back({map.choice<MapKind>("kind", kMapKindNames), map.index("axis", kNone),
                    map.index("index", kNone)});
  }
  return {fields.text("name"),
          fields.choice<Phase>("phase", kPhaseNames),
          fields.choice("kind", kOpKindNames, OpKind::Compute),
          fields.choice("gradient", kGradientNames, Gradient::None),
          fields.index("stack", kNone),
          fields.optional_text("scope"),
          fields.optional_text("arguments"),
          fields.optional_text("label"),
          fields.texts("operand_names"),
          std::move(maps),
          fields.index("region", kNone)};
}

std::map<std::string, double> parse_norms(const Fields& fields, const char* key) {
  std::map<std::string, double> norms;
  if (fields.has(key)) {
    for (const auto& [name, norm] : fields.at(key).items()) {
      norms[name] = as_number(norm, key);
    }
  }
  return norms;
}

EarlierStep parse_earlier_step(const Fields& fields) {
  std::vector<double> group_rates;
  for (const Json& rate : fields.list("group_rates")) {
    group_rates.push_back(as_number(rate, "group_rates"));
  }
  return {fields.integer("step"),
          fields.number("loss"),
          fields.number("gradient_norm"),
          fields.number("parameter_norm"),
          fields.number("learning_rate"),
          fields.number("loss_scale"),
          parse_norms(fields, "parameter_norms"),
          parse_norms(fields, "gradient_norms"),
          std::move(group_rates)};
}

Spike parse_spike(const Fields& fields) {
  return {fields.text("measure"), fields.text("shape") == "climb",
          as_number(fields.at("value"), "value"), as_number(fields.at("usual"), "usual"),
          fields.integer("since")};
}

std::optional<Counts> parse_counts(const Fields& owner, const char* field) {
  if (!owner.has(field)) {
    return std::nullopt;
  }
  const Fields fields(owner.at(field), "a set of counts");
  const auto count = [&](const char* key) {
    const int64_t number = fields.integer(key, 0);
    require(number >= 0 && number <= kMaxElements, "'", key, "' cannot be ", number);
    return number;
  };
  return Counts{count("nan"), count("posinf"), count("neginf"),
                fields.number("max_abs").value_or(-1)};
}

void parse_ranks(const Fields& fields, Summary& summary) {
  constexpr int64_t kMostRanks = 1 << 20;
  summary.world_size = fields.integer("world_size", 1);
  require(summary.world_size >= 1 && summary.world_size <= kMostRanks, "'world_size' cannot be ",
          summary.world_size);
  summary.is_summary_only = fields.flag("outline");
  for (const Json& json : fields.list("collectives")) {
    const Fields entry(json, "a collective");
    summary.collectives.push_back({entry.index("op"), entry.text("name"), entry.text("group"),
                                   entry.integer("order"), entry.dtype(), entry.flag("sums"),
                                   parse_counts(entry, "sent"), parse_counts(entry, "received")});
  }
  for (const Json& json : fields.list("groups")) {
    const Fields group(json, "a group");
    summary.groups[group.text("name")] = group.integers("ranks");
  }
}

DType dtype_of_value(const Trace& trace, int value) {
  require(value >= 0 && value < std::ssize(trace.leaves) + std::ssize(trace.all_results), "value ",
          value, " is read before it is defined");
  if (trace.is_leaf(value)) {
    return trace.leaves[value].dtype;
  }
  const int view_type = trace.result_of(value).view.view_type;
  require(view_type >= 0 && view_type < std::ssize(trace.view_types), "layout ", view_type,
          " does not exist");
  return trace.view_types[view_type].type.dtype;
}

Region parse_region(const Fields& fields, Trace& trace) {
  Region region{fields.text("name"), fields.text("compiler"), fields.index("stack", kNone),
                fields.flag("redrawn")};
  for (const Json& entry : fields.list("results")) {
    const Fields result(entry, "a result of a region");
    const std::optional<Counts> counts = parse_counts(result, "recorded");
    require(counts.has_value(), "a result of a region has no 'recorded'");
    region.results.push_back({result.text("name"), parse_view(result.at("view"), trace), *counts});
  }
  return region;
}

}  // namespace

Summary parse_summary(const Json& json) {
  const Fields fields(json, "the summary");
  const int64_t format = fields.integer("format");
  if (format > kTraceFormat) {
    throw NewerFormat(cat("has trace format version ", format, ", newer than the version ",
                          kTraceFormat, " that this nanhunt reads; upgrade nanhunt"));
  }
  require(format >= 1, "there is no format ", format);
  Summary summary;
  summary.run = fields.optional_text("run");
  summary.started = fields.number("started").value_or(0);
  require(std::isfinite(summary.started), "'started' must be finite");
  summary.step = fields.integer("step", 0);
  summary.rank = fields.integer("rank", 0);
  summary.framework = fields.optional_text("framework");
  summary.framework_version = fields.optional_text("framework_version");
  summary.device = fields.optional_text("device");
  summary.host = fields.optional_text("host");
  summary.recorder = fields.optional_text("recorder");
  if (fields.has("symptom")) {
    const Fields symptom(fields.at("symptom"), "the symptom");
    summary.symptom = {symptom.text("kind"), symptom.optional_text("name")};
  }
  if (fields.has("spike")) {
    summary.spike = parse_spike(Fields(fields.at("spike"), "the spike"));
  }
  summary.handled = fields.flag("handled");
  summary.reduced = fields.flag("reduced");
  if (fields.has("first_bad_op")) {
    summary.first_bad_op = fields.integer("first_bad_op");
  }
  summary.notes = fields.texts("notes");
  parse_ranks(fields, summary);
  return summary;
}

std::optional<Counts> parse_recorded(const Fields& owner) {
  return parse_counts(owner, "recorded");
}

std::optional<Excerpt> parse_excerpt(const Fields& tensor) {
  if (!tensor.has("excerpt")) {
    return std::nullopt;
  }
  const Fields fields(tensor.at("excerpt"), "an excerpt");
  return Excerpt{fields.integer("of"), fields.integer("first", 0), parse_recorded(fields),
                 fields.number("norm")};
}

int parse_view_type(const Fields& fields, DType dtype, Trace& trace) {
  const Shape shape = as_integers(fields.at("shape"), "shape");
  validate_shape(shape);
  const Shape strides =
      fields.has("strides") ? fields.integers("strides") : row_major_strides(shape);
  trace.view_types.push_back({{dtype, shape}, strides});
  return static_cast<int>(trace.view_types.size()) - 1;
}

View parse_view(const Json& json, Trace& trace) {
  const Fields fields(json, "a view");
  const int value = fields.index("value");
  return {value, parse_view_type(fields, dtype_of_value(trace, value), trace),
          fields.integer("offset", 0)};
}

void parse_tables(const Fields& graph, Trace& trace) {
  for (const Json& entry : graph.list("leaves")) {
    const Fields leaf(entry, "a leaf");
    trace.leaves.push_back({leaf.dtype(), leaf.integer("size"), leaf.index("tensor", kNone)});
  }
  Statements statements;
  for (const Json& entry : graph.list("statements")) {
    statements.push_back(
        std::make_shared<Statement>(parse_statement(Fields(entry, "a statement"))));
  }
  for (const Json& entry : graph.list("frames")) {
    trace.frames.push_back(parse_frame(Fields(entry, "a frame"), statements));
  }
  for (const Json& entry : graph.list("stacks")) {
    std::vector<int>& stack = trace.stacks.emplace_back();
    for (const Json& frame : as_list(entry, "stacks")) {
      stack.push_back(as_index(frame, "stacks"));
    }
  }
  for (const Json& entry : graph.list("sites")) {
    trace.sites.push_back(parse_site(Fields(entry, "a site")));
  }
  for (const Json& entry : graph.list("bodies")) {
    try {
      trace.bodies.push_back(parse_body(entry));
    } catch (const Error& error) {
      fail("in body ", trace.bodies.size(), ", ", error.what());
    }
  }
}

void parse_annotations(const Fields& graph, Trace& trace) {
  for (const Json& entry : graph.list("inputs")) {
    const Fields input(entry, "an input");
    trace.inputs.push_back({input.text("name"), input.choice<InputRole>("role", kInputRoleNames),
                            parse_view(input.at("view"), trace), input.integer("batch_axis", 0),
                            input.flag("guessed"), input.integers("sample_ids"),
                            input.integers("sample_rows")});
  }
  for (const Json& entry : graph.list("outputs")) {
    const Fields output(entry, "an output");
    trace.outputs.push_back(
        {output.text("name"), output.choice<OutputRole>("role", kOutputRoleNames),
         parse_view(output.at("view"), trace), parse_recorded(output), output.flag("excused")});
  }
  for (const Json& entry : graph.list("stored")) {
    const Fields stored(entry, "an entry of 'stored'");
    trace.stored[stored.index("value")] = stored.index("tensor");
  }
  for (const Json& entry : graph.list("regions")) {
    trace.regions.push_back(parse_region(Fields(entry, "a region"), trace));
  }
  if (graph.has("raised")) {
    const Fields raised(graph.at("raised"), "'raised'");
    trace.raised = {raised.index("op"), raised.optional_text("type"),
                    raised.optional_text("message")};
  }
  for (const Json& entry : graph.list("settings")) {
    const Fields setting(entry, "a setting");
    trace.settings.push_back({setting.text("name"), as_number(setting.at("value"), "value")});
  }
  for (const Json& entry : graph.list("history")) {
    trace.history.push_back(parse_earlier_step(Fields(entry, "an entry of 'history'")));
  }
}

}  // namespace nanhunt
