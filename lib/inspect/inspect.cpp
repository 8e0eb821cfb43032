#include "inspect/inspect.h"

#include <charconv>
#include <set>

#include "blame/retention.h"
#include "finding/wording.h"
#include "graph/chunks.h"
#include "trace/npy.h"

namespace nanhunt {
namespace {

constexpr size_t kValuesShown = 8;
constexpr int64_t kValuesPrinted = 1024;

std::vector<TensorGroup> stored_groups(const Trace& trace) {
  std::vector<TensorGroup> groups;
  groups.reserve(kInputRoleNames.size() + 3);
  for (const std::string_view role : kInputRoleNames) {
    groups.push_back({std::string(role)});
  }
  groups.push_back({"pin"});
  groups.push_back({"opaque result"});
  groups.push_back({"omitted"});
  const auto add = [&](size_t group, int number) {
    const auto& [tensor, hash, excerpt] = trace.tensors[number];
    if (!excerpt || tensor.size() > 0) {
      ++groups[group].count;
      groups[group].bytes += tensor.bytes();
    }
    if (excerpt) {
      ++groups.back().count;
      groups.back().bytes += (excerpt->of - tensor.size()) * info(tensor.dtype).bytes;
    }
  };
  std::vector<InputRole> roles(trace.leaves.size(), InputRole::Constant);
  for (const Input& input : trace.inputs) {
    roles[input.view.value] = input.role;
  }
  for (size_t leaf = 0; leaf < roles.size(); ++leaf) {
    if (trace.leaves[leaf].tensor != kNone) {
      add(static_cast<size_t>(roles[leaf]), trace.leaves[leaf].tensor);
    }
  }
  for (const auto& [value, tensor] : trace.stored) {
    const bool opaque = !trace.is_leaf(value) && trace.site(trace.producer(value)).is_stored();
    add(kInputRoleNames.size() + (opaque ? 1 : 0), tensor);
  }
  std::erase_if(groups, [](const TensorGroup& group) { return group.count == 0; });
  return groups;
}

std::string origin_of(const Trace& trace, int value) {
  if (!trace.is_leaf(value)) {
    return cat("op ", trace.producer(value), ", ", op_and_location(trace, trace.producer(value)));
  }
  const Input* input = input_of(trace, value);
  return input == nullptr ? "a constant"
                          : cat(name_in(kInputRoleNames, input->role), " ", input->name);
}

TensorDetail detail_of(Replay& replay, int value_number, const Layout& layout) {
  TensorDetail detail;
  detail.origin = origin_of(replay.trace(), value_number);
  detail.type = {replay.trace().values[value_number].dtype, layout.shape};
  if (!replay.trace().extent(value_number).is_whole()) {
    detail.origin += "; the trace omits it, or what it is computed from";
    return detail;
  }
  Tensor tensor;
  try {
    tensor = replay.buffer(value_number).with_layout(layout);
  } catch (const Unavailable&) {
    return detail;
  }
  detail.counts = replay.backend().scan(tensor);
  int64_t i = 0;
  for_each_value(tensor, [&](double value) {
    if (detail.first_values.size() < kValuesShown) {
      detail.first_values.push_back(value);
    }
    if (std::isfinite(value)) {
      const auto [low, high] = detail.range.value_or(std::pair{value, value});
      detail.range = {std::min(low, value), std::max(high, value)};
    } else if (detail.first_bad.size() < kValuesShown) {
      detail.first_bad.emplace_back(unravel(i, tensor.shape()), value);
    }
    ++i;
  });
  return detail;
}

int existing_op(const Trace& trace, int64_t index) {
  require(index >= 0 && index < trace.op_count(), "there is no op ", index, ": ", trace.path,
          " has ", counted(trace.op_count(), "op"), ", counted from 0");
  return static_cast<int>(index);
}

// With its name.
std::pair<View, std::string> chosen_view(const Trace& trace, const TensorChoice& choice) {
  if (!choice.op) {
    if (const auto input = trace.input_by_name.find(choice.name);
        input != trace.input_by_name.end()) {
      return {trace.inputs[input->second].view, choice.name};
    }
    const auto output = std::ranges::find(trace.outputs, choice.name, &Output::name);
    require(output != trace.outputs.end(), trace.path, " has no input or output called '",
            choice.name, "'; `nanhunt show --format json` lists them");
    return {output->view, choice.name};
  }
  const int op = existing_op(trace, *choice.op);
  const char* kind = choice.operand ? "operand" : "result";
  const int64_t count = choice.operand ? trace.ops[op].operand_count : trace.ops[op].result_count;
  const int64_t wanted = choice.operand.value_or(choice.result.value_or(1));
  require(wanted >= 1 && wanted <= count, "there is no ", kind, " ", wanted, ": op ", op, " has ",
          counted(count, kind), ", counted from 1");
  return {choice.operand ? trace.operands(op)[wanted - 1] : trace.results(op)[wanted - 1].view,
          cat(kind, " ", wanted, " of op ", op)};
}

// A negative bound counts from the end.
int64_t parse_bound(std::string_view text, int64_t length, int64_t absent) {
  int64_t bound = absent;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), bound);
  require(text.empty() || (error == std::errc() && end == text.data() + text.size()),
          "--slice takes numbers and ranges such as 0,2:5, not '", text, "'");
  return bound < 0 ? bound + length : bound;
}

Layout sliced(const Layout& layout, std::string slice) {
  std::erase_if(slice, [](char letter) { return letter == ' ' || letter == '[' || letter == ']'; });
  std::istringstream parts(slice);
  Layout part{{}, {}, layout.offset};
  std::string text;
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    const int64_t length = layout.shape[axis];
    if (!std::getline(parts, text, ',')) {
      text = ":";
    }
    const size_t colon = text.find(':');
    int64_t begin = parse_bound(text.substr(0, colon), length, 0);
    if (colon == std::string::npos) {
      require(!text.empty() && begin >= 0 && begin < length, "--slice has '", text, "' for axis ",
              axis, ", whose length is ", length);
    } else {
      begin = std::clamp<int64_t>(begin, 0, length);
      const int64_t end =
          std::clamp(parse_bound(text.substr(colon + 1), length, length), begin, length);
      part.shape.push_back(end - begin);
      part.strides.push_back(layout.strides[axis]);
    }
    part.offset += begin < length ? begin * layout.strides[axis] : 0;
  }
  require(!std::getline(parts, text, ','), "--slice has more parts than the shape ",
          to_string(layout.shape), " has axes");
  return part;
}

}  // namespace

TraceOverview overview_of(const Trace& trace) {
  TraceOverview overview;
  overview.trace = trace.path;
  overview.summary = trace.summary;
  overview.ops = tally_ops(trace);
  overview.stored = stored_groups(trace);
  overview.history_steps = static_cast<int>(trace.history.size());
  for (int op = 0; op < trace.op_count(); ++op) {
    ++overview.ops_by_phase[trace.site(op).phase];
    for (const Result& result : trace.results(op)) {
      if (!overview.first_bad_op && result.recorded && result.recorded->bad() > 0) {
        overview.first_bad_op = summarize(trace, op, *result.recorded, result.view.value);
      }
    }
  }
  for (const Input& input : trace.inputs) {
    overview.inputs.push_back(
        {input.name, name_in(kInputRoleNames, input.role), trace.type(input.view), {}});
  }
  for (const Output& output : trace.outputs) {
    overview.outputs.push_back({output.name, name_in(kOutputRoleNames, output.role),
                                trace.type(output.view), output.recorded});
  }
  std::set<std::string> files;
  std::set<std::pair<std::string, int64_t>> lines;
  for (const Frame& frame : trace.frames) {
    files.insert(frame.file);
    if (!frame.code.empty()) {
      lines.emplace(frame.file, frame.line);
    }
  }
  overview.source_files.assign(files.begin(), files.end());
  overview.source_lines = static_cast<int>(lines.size());
  if (trace.raised) {
    overview.raised = cat("op ", trace.raised->op, ", ", op_and_location(trace, trace.raised->op),
                          ": ", trace.raised->type, ": ",
                          trace.raised->message.substr(0, trace.raised->message.find('\n')));
  }
  return overview;
}

OpDetail inspect_op(Session& session, int64_t index) {
  const Trace& trace = session.trace();
  const int op = existing_op(trace, index);
  ReplayOptions options = session.replay_options();
  options.retention = keep_for_blame;
  Replay replay(trace, session.backend(), options);

  OpDetail detail;
  detail.trace = trace.path;
  detail.op_total = trace.op_count();
  detail.kind = name_in(kOpKindNames, trace.site(op).kind);
  detail.arguments = trace.site(op).arguments;
  detail.iteration = trace.iteration(op);
  detail.stack = trace.stack(op);
  if (trace.ops[op].forward != kNone) {
    detail.forward = summarize(trace, trace.ops[op].forward);
  }
  for (const View& operand : trace.operands(op)) {
    detail.operands.push_back(detail_of(replay, operand.value, trace.layout(operand)));
  }
  for (const Result& result : trace.results(op)) {
    detail.results.push_back(detail_of(replay, result.view.value, trace.layout(result.view)));
    detail.results.back().recorded = result.recorded;
  }
  detail.op = summarize(
      trace, op, detail.results.empty() ? Counts{} : detail.results[0].counts.value_or(Counts{}));
  if (const Body* body = trace.body(op)) {
    for (const Node& node : body->nodes()) {
      detail.primitives.emplace_back(info(node.primitive).name);
    }
  }
  return detail;
}

TensorValues inspect_tensor(Session& session, const TensorChoice& choice) {
  const Trace& trace = session.trace();
  const auto [view, name] = chosen_view(trace, choice);
  const Layout layout = sliced(trace.layout(view), choice.slice);
  Replay replay(trace, session.backend(), session.replay_options());
  TensorValues shown{trace.path,
                     choice.slice.empty() ? name : cat(name, " at ", choice.slice),
                     detail_of(replay, view.value, layout),
                     {},
                     choice.save};
  require(trace.extent(view.value).is_whole(), trace.path, " omits ", name,
          ", or what it is computed from, to stay small");
  require(shown.detail.counts.has_value(), "the replay stops before it gets to ", name);
  const Tensor tensor = replay.buffer(view.value).with_layout(layout);
  if (!choice.save.empty()) {
    write_npy(tensor, choice.save);
    return shown;
  }
  for (int64_t at = 0; at < std::min(tensor.size(), kValuesPrinted); ++at) {
    shown.values.push_back(tensor.complex_at(at));
  }
  return shown;
}

}  // namespace nanhunt
