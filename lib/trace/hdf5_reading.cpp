#include <charconv>
#include <climits>

#include "trace/graph_reading.h"
#include "trace/hdf5_file.h"
#include "trace/readers.h"

namespace nanhunt {
namespace {

Json read_json(const Hdf5File& file, const char* name) {
  const std::vector<char> text = file.text(name);
  return parse_json({text.data(), text.size()});
}

StoredTensor map_tensor(const Fields& fields, const Hdf5File::Bytes& blob) {
  const DType dtype = fields.dtype();
  const Shape shape = {fields.integer("size")};
  validate_shape(shape);
  const int64_t offset = fields.integer("offset");
  require(offset >= 0 && offset % info(dtype).bytes == 0 && offset <= blob.size &&
              shape[0] * info(dtype).bytes <= blob.size - offset,
          "a tensor lies outside the stored data");

  const std::string digits = fields.text("xxh3");
  uint64_t hash = 0;
  const auto parsed = std::from_chars(digits.data(), digits.data() + digits.size(), hash, 16);
  require(parsed.ec == std::errc(), "a tensor's hash is no hexadecimal number");
  return {{dtype, Layout::row_major(shape), {blob.memory, blob.memory.get() + offset}},
          hash,
          parse_excerpt(fields)};
}

// Reads one column into the rows of a table. The first column read decides their number.
template <typename Row>
class TableReader {
 public:
  TableReader(const Hdf5File& file, std::vector<Row>& rows) : file_(file), rows_(rows) {}

  template <typename Assign>
  void column(const char* name, int64_t largest, Assign assign) {
    const std::vector<int64_t> cells = file_.integers(name);
    if (first_) {
      require(cells.size() < INT_MAX / 2, "it has more ops than nanhunt can hold");
      rows_.resize(cells.size());
      first_ = false;
    }
    require(cells.size() == rows_.size(), "its column '", name, "' has the wrong length");
    for (size_t i = 0; i < cells.size(); ++i) {
      require(cells[i] >= kNone && cells[i] <= largest, "its column '", name, "' holds ", cells[i]);
      assign(rows_[i], cells[i]);
    }
  }

  void column(const char* name, int Row::*member) {
    column(name, INT_MAX, [&](Row& row, int64_t cell) { row.*member = static_cast<int>(cell); });
  }

 private:
  const Hdf5File& file_;
  std::vector<Row>& rows_;
  bool first_ = true;
};

void read_operands(const Hdf5File& file, Trace& trace) {
  TableReader table(file, trace.all_operands);
  table.column("operand_value", &View::value);
  table.column("operand_layout", &View::view_type);
  table.column("operand_offset", kMaxElements, [](View& row, int64_t cell) { row.offset = cell; });
}

void read_results(const Hdf5File& file, Trace& trace) {
  TableReader table(file, trace.all_results);
  table.column("result_base", &Result::base);
  table.column("result_layout", INT_MAX,
               [](Result& row, int64_t cell) { row.view.view_type = static_cast<int>(cell); });
  table.column("result_offset", kMaxElements,
               [](Result& row, int64_t cell) { row.view.offset = cell; });
  table.column("result_nan", kMaxElements, [](Result& row, int64_t cell) {
    if (cell != kNone) {
      row.recorded = Counts{.nan = cell};
    }
  });
  for (const auto& column :
       {std::pair{"result_posinf", &Counts::posinf}, std::pair{"result_neginf", &Counts::neginf}}) {
    table.column(column.first, kMaxElements, [&](Result& row, int64_t cell) {
      if (row.recorded) {
        (*row.recorded).*column.second = std::max<int64_t>(cell, 0);
      }
    });
  }
  const std::vector<double> magnitudes = file.numbers("result_max_abs");
  require(magnitudes.size() == trace.all_results.size(),
          "its column 'result_max_abs' has the wrong length");
  for (size_t i = 0; i < magnitudes.size(); ++i) {
    if (std::optional<Counts>& recorded = trace.all_results[i].recorded) {
      recorded->max_abs = magnitudes[i];
    }
  }
}

void read_ops(const Hdf5File& file, Trace& trace) {
  TableReader table(file, trace.ops);
  table.column("op_site", &Op::site);
  table.column("op_body", &Op::body);
  table.column("op_forward", &Op::forward);
  table.column("op_iteration", &Op::iteration);
  table.column("op_operands", &Op::operand_count);
  table.column("op_results", &Op::result_count);

  int64_t operands = 0;
  int64_t results = 0;
  for (Op& op : trace.ops) {
    require(op.operand_count >= 0 && op.result_count >= 0, "an op has a negative count");
    op.first_operand = static_cast<int>(operands);
    op.first_result = static_cast<int>(results);
    operands += op.operand_count;
    results += op.result_count;
  }
  require(operands == std::ssize(trace.all_operands) && results == std::ssize(trace.all_results),
          "its ops do not add up to its operands and results");
}

}  // namespace

Summary read_hdf5_summary(const MappedFile& file) {
  return parse_summary(read_json(Hdf5File(file), kSummaryDataset));
}

Trace read_hdf5_form(const MappedFile& mapped) {
  const Hdf5File file(mapped);
  Trace trace;
  trace.summary = parse_summary(read_json(file, kSummaryDataset));

  const Json json = read_json(file, "graph");
  const Fields graph(json, "the graph");
  const Hdf5File::Bytes blob = file.bytes("tensors");
  for (const Json& tensor : graph.list("tensors")) {
    trace.tensors.push_back(map_tensor(Fields(tensor, "a tensor"), blob));
  }
  for (const Json& entry : graph.list("layouts")) {
    const Fields layout(entry, "a layout");
    parse_view_type(layout, layout.dtype(), trace);
  }
  for (const Json& passes : graph.list("iterations")) {
    trace.iterations.push_back(as_integers(passes, "iterations"));
  }
  parse_tables(graph, trace);
  read_operands(file, trace);
  read_results(file, trace);
  read_ops(file, trace);
  parse_annotations(graph, trace);
  return trace;
}

}  // namespace nanhunt
