#include "checkpoint/checkpoint.h"
#include "checkpoint/scan.h"
#include "inspect/inspect.h"
#include "options.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

struct ShowOptions {
  std::string trace;
  bool ops = false;
  bool scopes = false;
  OpFilter filter;
  TensorChoice tensor;
  EngineOptions engine;
  OutputOptions output;

  bool lists_ops() const { return ops || filter != OpFilter{}; }
  bool picks_tensor() const { return !tensor.name.empty() || tensor.operand || tensor.result; }
};

void add_options(CLI::App& command, ShowOptions& options) {
  command.add_option("TRACE", options.trace, "A trace, a safetensors file or index, or a folder");
  command.add_flag("--ops", options.ops, "List the ops; the next four options narrow the list");
  command
      .add_option("--scope", options.filter.scope,
                  "Only in this scope or below it; * matches anything")
      ->type_name("SCOPE");
  command.add_option("--phase", options.filter.phase, "Only in this phase")
      ->check(CLI::IsMember(std::vector<std::string>(kPhaseNames.begin(), kPhaseNames.end())));
  command.add_option("--name", options.filter.name, "Only with this text in their name");
  command.add_flag("--nonfinite", options.filter.nonfinite, "Only with NaN or Inf in a result");
  command.add_flag("--scopes", options.scopes, "Count those ops by scope instead");

  TensorChoice& tensor = options.tensor;
  command.add_option("--op", tensor.op, "Show this op, with its operands, values and stack")
      ->type_name("N");
  command.add_option("--operand", tensor.operand, "Print this operand of the op, counted from 1")
      ->type_name("K");
  command.add_option("--result", tensor.result, "Print this result of the op, counted from 1")
      ->type_name("K");
  command.add_option("--tensor", tensor.name, "Print this input or output")->type_name("NAME");
  command.add_option("--slice", tensor.slice, "Take only this part, as in 0,2:5")
      ->type_name("INDEX");
  command.add_option("--save", tensor.save, "Write the tensor to this .npy file")
      ->type_name("FILE");
  options.engine.add_to(command);
  options.output.add_to<Listing>(command);
}

void require_one_question(const ShowOptions& options) {
  const TensorChoice& tensor = options.tensor;
  const bool lists = options.lists_ops() || options.scopes;
  require(int{lists} + int{tensor.op.has_value()} + int{!tensor.name.empty()} <= 1,
          "choose one of a list of ops, --op and --tensor");
  require(tensor.op || !(tensor.operand || tensor.result), "--operand and --result need --op");
  require(!(tensor.operand && tensor.result), "choose one of --operand and --result");
  require(tensor.op || options.picks_tensor() || (tensor.slice.empty() && tensor.save.empty()),
          "--slice and --save need --op or --tensor");
}

int show_checkpoint(const ShowOptions& options) {
  const Settings settings = options.engine.settings();
  require(!options.lists_ops() && !options.scopes && !options.tensor.op &&
              !options.picks_tensor() && settings.device == "cpu" && !settings.precision,
          options.trace,
          " is a checkpoint, which is checked whole; the options for ops, tensors and replay need "
          "a trace");
  options.output.check();
  const CheckpointScan scan = scan_checkpoint(options.trace, settings.threads);
  options.output.write<Listing>(scan);
  return exit_status(scan.verdict());
}

}  // namespace

Action set_up_show(CLI::App& command) {
  auto options = std::make_shared<ShowOptions>();
  add_options(command, *options);

  return [options]() -> int {
    require_one_question(*options);
    if (means_checkpoint(options->trace)) {
      return show_checkpoint(*options);
    }
    const TensorChoice& tensor = options->tensor;
    const OutputOptions& output = options->output;
    const std::string path = choose_trace(options->trace);
    output.check();
    if (!tensor.save.empty()) {
      require_writable(tensor.save);
    }
    Session session(path, options->engine.settings());
    if (options->picks_tensor() || !tensor.slice.empty() || !tensor.save.empty()) {
      output.write<Listing>(inspect_tensor(session, tensor));
    } else if (tensor.op) {
      output.write<Listing>(inspect_op(session, *tensor.op));
    } else if (options->scopes) {
      output.write<Listing>(count_by_scope(list_ops(session, options->filter)));
    } else if (options->lists_ops()) {
      output.write<Listing>(list_ops(session, options->filter));
    } else {
      output.write<Listing>(overview_of(session.trace()));
    }
    return kClean;
  };
}

}  // namespace nanhunt
