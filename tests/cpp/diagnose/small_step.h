// A step that a test spells out, one primitive for each op and one op for each line.
#pragma once

#include <nlohmann/json.hpp>

#include "blame/retention.h"
#include "blame/symptom.h"
#include "diagnose/fault.h"
#include "session/session.h"
#include "trace/readers.h"

namespace nanhunt {

class SmallStep {
 public:
  using Json = nlohmann::json;

  // All tensors are vectors of one length. Leaves come before ops.
  int leaf(const std::string& name, const std::string& role, const Json& values,
           const std::string& dtype = "float32") {
    const int value = add_value(dtype);
    length_ = values.size();
    trace_["tensors"].push_back({{"dtype", dtype}, {"values", values}});
    trace_["leaves"].push_back({{"dtype", dtype}, {"size", length_}, {"tensor", value}});
    trace_["inputs"].push_back({{"name", name}, {"role", role}, {"view", view(value)}});
    return value;
  }

  int apply(const std::string& primitive, const std::vector<int>& operands) {
    return add_op({{"op", primitive}}, operands, dtypes_[operands.back()]);
  }
  int convert(int operand, const std::string& dtype) {
    return add_op({{"op", "convert"}, {"dtype", dtype}}, {operand}, dtype);
  }

  // Gives the last op other nodes, of which the last is its result.
  void replace_nodes(const Json& nodes) {
    Json& body = trace_["bodies"].back();
    body["nodes"] = nodes;
    body["outputs"][0] = body["inputs"].size() + nodes.size() - 1;
  }

  // For the ops that follow.
  void begin_backward() { site_["phase"] = "backward"; }
  void begin_region(const std::string& name, bool redrawn = false) {
    site_["region"] = trace_["regions"].size();
    trace_["regions"].push_back({{"name", name}, {"compiler", "xla"}, {"redrawn", redrawn}});
  }
  void end_region() { site_.erase("region"); }

  // Says how many NaN a value held in the compiled run.
  void saw_compiled(int value, int nan) {
    trace_["summary"]["symptom"] = {{"kind", "loss"}, {"name", "loss"}};
    trace_["regions"].back()["results"].push_back(
        {{"name", cat("value", value)}, {"view", view(value)}, {"recorded", {{"nan", nan}}}});
  }

  // Makes the last op opaque, with this result.
  void store_opaque(const Json& values) {
    trace_["sites"].back()["kind"] = "opaque";
    trace_["ops"].back().erase("body");
    trace_["stored"].push_back(
        {{"value", dtypes_.size() - 1}, {"tensor", trace_["tensors"].size()}});
    trace_["tensors"].push_back({{"dtype", dtypes_.back()}, {"values", values}});
  }

  // Takes the last result for the loss, and replays the step.
  Replay& run() {
    const int loss = static_cast<int>(dtypes_.size()) - 1;
    trace_["outputs"].push_back({{"name", "loss"}, {"role", "loss"}, {"view", view(loss)}});
    Trace trace = read_text_form(trace_.dump());
    validate(trace);
    session_ = std::make_unique<Session>(std::move(trace), Settings{});
    replay_ = std::make_unique<Replay>(session_->trace(), session_->backend(),
                                       ReplayOptions{.retention = keep_for_blame});
    replay_->run();
    return *replay_;
  }

  Session& session() { return *session_; }
  int op_of(int value) const { return session_->trace().producer(value); }

 private:
  Json view(int value) const { return {{"value", value}, {"shape", {length_}}}; }
  Json type(const std::string& dtype) const { return {{"dtype", dtype}, {"shape", {length_}}}; }

  int add_value(std::string dtype) {
    dtypes_.push_back(std::move(dtype));
    return static_cast<int>(dtypes_.size()) - 1;
  }

  int add_op(Json node, const std::vector<int>& operands, const std::string& dtype) {
    const size_t op = trace_["ops"].size();
    Json body = {{"outputs", {operands.size()}}};
    Json views;
    for (const int operand : operands) {
      node["args"].push_back(views.size());
      body["inputs"].push_back(type(dtypes_[operand]));
      views.push_back(view(operand));
    }
    body["nodes"].push_back(node);
    trace_["bodies"].push_back(body);
    trace_["frames"].push_back({{"file", "train.py"}, {"line", op + 1}});
    trace_["stacks"].push_back({op});
    site_.update({{"name", node["op"]}, {"stack", op}});
    trace_["sites"].push_back(site_);
    trace_["ops"].push_back(
        {{"site", op}, {"body", op}, {"operands", views}, {"results", Json::array({type(dtype)})}});
    return add_value(dtype);
  }

  Json trace_ = {{"summary", {{"format", 1}}}};
  Json site_ = {{"phase", "forward"}};
  size_t length_ = 0;
  std::vector<std::string> dtypes_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<Replay> replay_;
};

}  // namespace nanhunt
