#include "trace/graph_writing.h"

#include "graph/statement.h"

namespace nanhunt {
namespace {

OrderedJson expression_to_json(const Expression& expression) {
  JsonObjectBuilder fields({{"kind", name_in(Expression::kKindNames, expression.kind)}});
  if (expression.kind == Expression::Kind::Number) {
    fields.set("value", to_json(expression.value));
  }
  return fields.set("span", {expression.begin, expression.end})
      .unless("name", expression.name)
      .unless("keyword", expression.keyword)
      .unless("arguments", expression.arguments)
      .unless("lines", Shape{expression.first_line, expression.last_line}, {0, 0})
      .json();
}

OrderedJson statement_to_json(const Statement* statement) {
  OrderedJson json = JsonObjectBuilder({{"xxh3", statement->file_hash}, {"line", statement->line}})
                         .set("text", statement->text)
                         .unless("block_end", statement->block_end)
                         .unless("spare_name", statement->spare_name)
                         .unless("imports", statement->imports)
                         .json();
  for (const Expression& expression : statement->expressions) {
    json["expressions"].push_back(expression_to_json(expression));
  }
  return json;
}

// Adds the frame's statement to `statements`, unless it is there already.
OrderedJson frame_to_json(const Frame& frame, std::vector<const Statement*>& statements) {
  const int64_t number = std::ranges::find(statements, frame.statement.get()) - statements.begin();
  if (frame.statement && number == std::ssize(statements)) {
    statements.push_back(frame.statement.get());
  }
  return JsonObjectBuilder({{"file", frame.file}, {"line", frame.line}})
      .unless("function", frame.function)
      .unless("code", frame.code)
      .unless("columns", Shape{frame.begin, frame.end}, {0, 0})
      .unless("user", frame.user, true)
      .unless<int64_t>("statement", frame.statement ? number : kNone, kNone)
      .unless("calls", frame.statement ? frame.calls : std::vector<int>{})
      .json();
}

OrderedJson site_to_json(const Site& site) {
  std::vector<OrderedJson> maps;
  maps.reserve(site.maps.size());
  for (const Mapping& map : site.maps) {
    maps.push_back(JsonObjectBuilder({{"kind", name_in(kMapKindNames, map.kind)}})
                       .unless("axis", map.axis, kNone)
                       .unless("index", map.index, kNone)
                       .json());
  }
  return JsonObjectBuilder({{"name", site.name}, {"phase", name_in(kPhaseNames, site.phase)}})
      .unless("stack", site.stack, kNone)
      .unless("scope", site.scope)
      .unless<std::string>("kind", name_in(kOpKindNames, site.kind), "compute")
      .unless<std::string>("gradient", name_in(kGradientNames, site.gradient), "none")
      .unless("arguments", site.arguments)
      .unless("label", site.label)
      .unless("operand_names", site.operand_names)
      .unless("maps", maps)
      .unless("region", site.region, kNone)
      .json();
}

OrderedJson step_to_json(const EarlierStep& step) {
  OrderedJson json = JsonObjectBuilder({{"step", step.step}})
                         .if_known("loss", step.loss)
                         .if_known("gradient_norm", step.gradient_norm)
                         .if_known("parameter_norm", step.parameter_norm)
                         .if_known("learning_rate", step.learning_rate)
                         .if_known("loss_scale", step.loss_scale)
                         .json();
  for (const auto& [name, norm] : step.parameter_norms) {
    json["parameter_norms"][name] = to_json(norm);
  }
  for (const auto& [name, norm] : step.gradient_norms) {
    json["gradient_norms"][name] = to_json(norm);
  }
  for (const double rate : step.group_rates) {
    json["group_rates"].push_back(to_json(rate));
  }
  return json;
}

template <typename Items, typename Convert>
void add_list(OrderedJson& graph, const char* key, const Items& items, Convert convert) {
  for (const auto& item : items) {
    graph[key].push_back(convert(item));
  }
}

}  // namespace

OrderedJson to_json(double value) {
  if (std::isfinite(value)) {
    return value;
  }
  return std::isnan(value) ? "nan" : (value > 0 ? "inf" : "-inf");
}

OrderedJson to_json(std::complex<double> value) {
  if (value.imag() == 0) {
    return to_json(value.real());
  }
  return OrderedJson::array({to_json(value.real()), to_json(value.imag())});
}

OrderedJson to_json(const Counts& counts) {
  return JsonObjectBuilder(
             {{"nan", counts.nan}, {"posinf", counts.posinf}, {"neginf", counts.neginf}})
      .if_known("max_abs", counts.max_abs < 0 ? std::nullopt : std::optional(counts.max_abs))
      .json();
}

OrderedJson to_json(const Excerpt& excerpt) {
  return JsonObjectBuilder({{"of", excerpt.of}, {"first", excerpt.first}})
      .if_known("recorded", excerpt.recorded)
      .if_known("norm", excerpt.norm)
      .json();
}

OrderedJson to_json(const Summary& summary) {
  JsonObjectBuilder fields({{"format", kTraceFormat}, {"step", summary.step}});
  fields.unless("rank", summary.rank)
      .unless("run", summary.run)
      .unless("started", summary.started)
      .unless("framework", summary.framework)
      .unless("framework_version", summary.framework_version)
      .unless("device", summary.device)
      .unless("host", summary.host)
      .unless("recorder", summary.recorder);
  if (summary.symptom) {
    fields.set("symptom", {{"kind", summary.symptom->kind}, {"name", summary.symptom->name}});
  }
  if (const std::optional<Spike>& spike = summary.spike) {
    fields.set("spike", {{"measure", spike->measure},
                         {"shape", spike->is_climb ? "climb" : "jump"},
                         {"value", to_json(spike->value)},
                         {"usual", to_json(spike->usual)},
                         {"since", spike->since}});
  }
  if (summary.first_bad_op) {
    fields.set("first_bad_op", *summary.first_bad_op);
  }
  OrderedJson collectives = OrderedJson::array();
  for (const Collective& entry : summary.collectives) {
    JsonObjectBuilder own({{"op", entry.op}, {"name", entry.name}, {"group", entry.group}});
    own.set("order", entry.order).set("dtype", info(entry.dtype).name).unless("sums", entry.sums);
    collectives.push_back(
        own.if_known("sent", entry.sent).if_known("received", entry.received).json());
  }
  OrderedJson groups = OrderedJson::array();
  for (const auto& [name, ranks] : summary.groups) {
    groups.push_back({{"name", name}, {"ranks", ranks}});
  }
  return fields.unless("notes", summary.notes)
      .unless<int64_t>("world_size", summary.world_size, 1)
      .unless("handled", summary.handled)
      .unless("reduced", summary.reduced)
      .unless("outline", summary.is_summary_only)
      .unless("collectives", collectives, OrderedJson::array())
      .unless("groups", groups, OrderedJson::array())
      .json();
}

OrderedJson to_json(const Layout& layout) {
  return JsonObjectBuilder()
      .set("shape", layout.shape)
      .unless("strides", layout.strides, row_major_strides(layout.shape))
      .unless("offset", layout.offset)
      .json();
}

OrderedJson to_json(const Trace& trace, const View& view) {
  OrderedJson json = {{"value", view.value}};
  json.update(to_json(trace.layout(view)));
  return json;
}

OrderedJson graph_to_json(const Trace& trace) {
  OrderedJson graph = OrderedJson::object();
  add_list(graph, "leaves", trace.leaves, [](const Leaf& leaf) {
    return JsonObjectBuilder({{"dtype", info(leaf.dtype).name}, {"size", leaf.size}})
        .unless("tensor", leaf.tensor, kNone)
        .json();
  });
  add_list(graph, "inputs", trace.inputs, [&](const Input& input) {
    return JsonObjectBuilder({{"name", input.name}, {"role", name_in(kInputRoleNames, input.role)}})
        .set("view", to_json(trace, input.view))
        .unless("batch_axis", input.batch_axis)
        .unless("guessed", input.guessed)
        .unless("sample_ids", input.sample_ids)
        .unless("sample_rows", input.sample_rows)
        .json();
  });
  add_list(graph, "outputs", trace.outputs, [&](const Output& output) {
    return JsonObjectBuilder(
               {{"name", output.name}, {"role", name_in(kOutputRoleNames, output.role)}})
        .set("view", to_json(trace, output.view))
        .if_known("recorded", output.recorded)
        .unless("excused", output.excused)
        .json();
  });
  add_list(graph, "stored", std::map(trace.stored.begin(), trace.stored.end()), [](auto entry) {
    return OrderedJson{{"value", entry.first}, {"tensor", entry.second}};
  });
  std::vector<const Statement*> statements;
  add_list(graph, "frames", trace.frames,
           [&](const Frame& frame) { return frame_to_json(frame, statements); });
  add_list(graph, "statements", statements, statement_to_json);
  add_list(graph, "stacks", trace.stacks, [](const auto& stack) { return OrderedJson(stack); });
  add_list(graph, "sites", trace.sites, site_to_json);
  add_list(graph, "bodies", trace.bodies, body_to_json);
  add_list(graph, "regions", trace.regions, [&](const Region& region) {
    OrderedJson json = JsonObjectBuilder({{"name", region.name}, {"compiler", region.compiler}})
                           .unless("stack", region.stack, kNone)
                           .unless("redrawn", region.redrawn)
                           .json();
    add_list(json, "results", region.results, [&](const CompiledResult& result) {
      return OrderedJson{{"name", result.name},
                         {"view", to_json(trace, result.view)},
                         {"recorded", to_json(result.recorded)}};
    });
    return json;
  });
  if (trace.raised) {
    graph["raised"] = JsonObjectBuilder({{"op", trace.raised->op}})
                          .unless("type", trace.raised->type)
                          .unless("message", trace.raised->message)
                          .json();
  }
  add_list(graph, "settings", trace.settings, [](const Setting& setting) {
    return JsonObjectBuilder({{"name", setting.name}, {"value", to_json(setting.value)}}).json();
  });
  add_list(graph, "history", trace.history, step_to_json);
  return graph;
}

std::string dump_line(const OrderedJson& json) {
  // In ASCII, so that the file is safe to print and survives being pasted.
  return json.dump(-1, ' ', true, OrderedJson::error_handler_t::replace);
}

}  // namespace nanhunt
