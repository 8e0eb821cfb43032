// Repairs that compute some ops in float32.
#include <algorithm>
#include <numeric>
#include <set>

#include "causes/repairs/offer.h"

namespace nanhunt {
namespace {

constexpr size_t kMostWidenedOps = 8;

bool is_cast(const Syntax& call) {
  return call.is_among({"to", "type", "type_as", "astype", "cast", "half", "bfloat16", "float",
                        "float16", "asarray", "array", "convert_element_type"});
}

bool multiplies_matrices(const Trace& trace, int op) {
  return has_node(trace.body(op), sums_products);
}

// Under autocast, PyTorch rounds float32 parameters by itself, where the source has no cast.
bool uses_autocast(const Trace& trace) {
  const auto is_wide_parameter = [&](const Input& input) {
    return input.role == InputRole::Parameter && trace.type(input.view).dtype == DType::Float32;
  };
  const auto is_narrow_parameter = [&](const Input& input) {
    return input.role == InputRole::Parameter && is_narrow_float(trace.type(input.view).dtype);
  };
  return trace.summary.framework == "pytorch" &&
         (std::ranges::any_of(trace.inputs, is_wide_parameter) ||
          std::ranges::none_of(trace.inputs, is_narrow_parameter));
}

// Writes the patch. The what-if rounds a wide result again for each reader that stays narrow, so
// the patch casts what enters the widened calls to float32, and casts what leaves them back.
class Widener {
 public:
  Widener(Rewrite& rewrite, const Trace& trace, const std::vector<int>& runs)
      : rewrite_(rewrite), trace_(trace), runs_(runs) {
    for (const int op : runs) {
      widened_.insert(op);
      // Copies and reshapes inside a call take the type that they are given.
      for (const int other : rewrite.calls.ops_of_call(op)) {
        patch_only_if(std::ranges::binary_search(runs, other) || is_selection(trace, other));
        widened_.insert(other);
      }
    }
  }

  Syntax write() {
    std::vector<Syntax> calls;
    for (const int op : rewrite_.calls.one_of_each(runs_)) {
      if (const Syntax call = rewrite_.calls.of(op); std::ranges::count(calls, call) == 0) {
        calls.push_back(call);
        write_call(call, rewrite_.calls.ops_of_call(op));
      }
    }
    patch_only_if(changes_);
    return calls.front();
  }

 private:
  bool is_narrow(const View& view) const { return is_narrow_float(trace_.type(view).dtype); }

  void cast(const Syntax& expression, DType dtype) {
    changes_ = true;
    rewrite_.wrap(expression, [spelling = rewrite_.spelling(expression), dtype](const Code& code) {
      return spelling.cast(code, dtype);
    });
  }

  void write_call(const Syntax& call, const std::vector<int>& ops) {
    patch_only_if(!call.is_in_place());
    if (is_cast(call)) {
      write_cast(call, ops);
    } else {
      widen_arguments(call, ops);
    }
    if (const std::optional<DType> dtype = type_for_readers(ops)) {
      cast(call, *dtype);
    }
    const auto multiplies = [&](int op) { return multiplies_matrices(trace_, op); };
    if (std::ranges::any_of(ops, multiplies) && uses_autocast(trace_)) {
      leave_autocast(call);
    }
  }

  void write_cast(const Syntax& call, const std::vector<int>& ops) {
    const int op = ops.front();
    patch_only_if(only_converts(trace_.body(op)));
    if (is_narrow(trace_.results(op).front().view)) {
      // `.to()` may move the tensor to a device too.
      patch_only_if(call.arguments().size() <= 2);
      changes_ = true;
      rewrite_.replace(call, rewrite_.spelling(call).cast(input_of(call).code(), DType::Float32));
    }
  }

  void widen_arguments(const Syntax& call, const std::vector<int>& ops) {
    // For each float operand of the call's first run: whether it is still narrow.
    std::vector<bool> narrow;
    bool any_narrow = false;
    bool any_wide = false;
    bool in_first_run = true;
    for (const int op : ops) {
      in_first_run = in_first_run && (op == ops.front() || !trace_.same_call(op, ops.front()));
      for (const View& operand : trace_.operands(op)) {
        const int producer = trace_.producer(operand.value);
        if (std::ranges::count(ops, producer) > 0 && !trace_.same_call(producer, op)) {
          continue;
        }
        const bool stays_narrow = is_narrow(operand) && !widened_.contains(producer);
        patch_only_if(is_float(trace_.type(operand).dtype));
        any_narrow = any_narrow || stays_narrow;
        any_wide = any_wide || !stays_narrow;
        if (in_first_run) {
          narrow.push_back(stays_narrow);
        }
      }
    }
    if (!any_narrow) {
      return;
    }
    std::vector<Syntax> tensors = call.positional();
    std::erase_if(tensors, [](const Syntax& argument) { return argument.is_literal(); });
    // One tensor that is passed twice may be one operand.
    const bool are_same = tensors.size() == 2 && tensors[0].code().text == tensors[1].code().text;
    if (tensors.size() != narrow.size() && !are_same) {
      // The others are Python numbers.
      patch_only_if(narrow.size() == 1 && ops.size() == 1 && !any_wide);
      tensors = {rewrite_.calls.argument(ops.front(), 0)};
    }
    for (const Syntax& tensor : tensors) {
      patch_only_if(tensor->kind != Syntax::Kind::Other);
      const bool is_widened =
          std::ranges::any_of(runs_, [&](int op) { return rewrite_.calls.of(op) == tensor; });
      if (!is_widened) {
        cast(tensor, DType::Float32);
      }
    }
  }

  // The narrow type in which the call's results are read outside the widened calls, if they are.
  std::optional<DType> type_for_readers(const std::vector<int>& ops) const {
    std::optional<DType> dtype;
    bool is_read_wide = false;
    for (const int op : ops) {
      if (trace_.results(op).empty() || !is_narrow(trace_.results(op).front().view)) {
        continue;
      }
      patch_only_if(trace_.results(op).size() == 1);
      const View& result = trace_.results(op).front().view;
      bool leaves = std::ranges::any_of(
          trace_.outputs, [&](const Output& output) { return output.view.value == result.value; });
      for (const int reader : forward_readers(trace_, op)) {
        const bool is_inside = std::ranges::count(ops, reader) > 0 && !trace_.same_call(reader, op);
        leaves = leaves || !widened_.contains(reader);
        if (widened_.contains(reader) && !is_inside) {
          is_read_wide = true;
          // What a branch or a loop's body returns must keep its type.
          patch_only_if(rewrite_.calls.of(op).frame().function ==
                        rewrite_.calls.of(reader).frame().function);
        }
      }
      dtype = leaves ? std::optional(trace_.type(result).dtype) : dtype;
    }
    patch_only_if(!dtype || !is_read_wide);
    return dtype;
  }

  // Autocast would round the factors of a product again.
  void leave_autocast(const Syntax& call) {
    for (int op = 0; op < trace_.op_count(); ++op) {
      const Frame* frame = trace_.location(op);
      const bool is_here =
          frame != nullptr && frame->file == call.frame().file &&
          frame->line >= call.statement().line &&
          frame->line < call.statement().line + std::ranges::count(call.statement().text, '\n') - 1;
      patch_only_if(!is_here || widened_.contains(op) || trace_.site(op).phase == Phase::Backward ||
                    !multiplies_matrices(trace_, op));
    }
    const std::string& device = trace_.summary.device;
    const std::string kind = device.substr(0, device.find_first_of(":, "));
    patch_only_if(kind == "cpu" || kind == "cuda");
    const Code manager =
        rewrite_.spelling(call).call("autocast", {'"' + kind + '"', "enabled=False"});
    rewrite_.enclose(call, cat("with ", manager.text, ":"));
  }

  Rewrite& rewrite_;
  const Trace& trace_;
  const std::vector<int>& runs_;
  std::set<int> widened_;
  bool changes_ = false;
};

void add_widening_of(Repairs& repairs, const Trace& trace, const std::vector<int>& ops) {
  const std::vector<int> runs = runs_of_calls(trace, ops);
  const auto apply = [&trace, ops](Editor& editor) {
    return editor.widen(with_gradient_ops(trace, ops), DType::Float32);
  };
  offer(repairs, trace,
        {.summary = "Compute " + listed(calls_named(trace, ops)) + " in float32",
         .apply = apply,
         .widens = true,
         .op = ops.front()},
        [&](Rewrite& rewrite) { return Widener(rewrite, trace, runs).write(); });
}

}  // namespace

void add_widening(Repairs& repairs, const RuleContext& context, const std::vector<int>& ops) {
  const Trace& trace = context.trace;
  // A wide result may overflow again in the next narrow op, so offer ever longer parts of the
  // trail.
  std::vector<int> chosen = ops;
  size_t offered = 0;
  for (int op = context.op; op != kNone && chosen.size() < kMostWidenedOps;) {
    if (const size_t runs = runs_of_calls(trace, chosen).size(); runs > offered) {
      offered = runs;
      add_widening_of(repairs, trace, chosen);
    }
    const auto next = context.trail.next.find(op);
    op = next == context.trail.next.end() ? kNone : next->second;
    if (op != kNone) {
      const int forward = trace.ops[op].forward;
      chosen.push_back(forward == kNone ? op : forward);
    }
  }
  const auto offer_phases = [&](const std::string& summary, Phase first) {
    repairs.push_back({summary, [&trace, first](Editor& editor) {
                         std::vector<int> all(trace.op_count());
                         std::iota(all.begin(), all.end(), 0);
                         std::erase_if(all, [&](int op) { return trace.site(op).phase < first; });
                         return editor.widen(all, DType::Float32);
                       }});
    repairs.back().widens = repairs.back().is_global = true;
  };
  if (context.site().phase == Phase::Optimizer) {
    offer_phases("Compute the optimizer's update and keep its state in float32", Phase::Optimizer);
  }
  offer_phases("Compute the whole step in float32", Phase::Input);
}

}  // namespace nanhunt
