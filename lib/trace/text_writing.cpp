#include <charconv>
#include <cstring>
#include <fstream>
#include <utility>

#include "tensor/error.h"
#include "trace/graph_writing.h"

namespace nanhunt {
namespace {

constexpr int64_t kMostElements = 10'000'000;

// The fewest digits that give the same element when they are read: 0.1, not 0.10000000149.
double shortest(DType dtype, double value) {
  if (!is_float(dtype) || !std::isfinite(value)) {
    return value;
  }
  for (int digits = 1; digits <= 9; ++digits) {
    std::array<char, 32> text{};
    const char* end =
        std::to_chars(text.begin(), text.end(), value, std::chars_format::general, digits).ptr;
    double read = 0;
    std::from_chars(text.data(), end, read);
    if (round_to(dtype, read) == value) {
      return read;
    }
  }
  return value;
}

OrderedJson tensor_to_json(const Tensor& tensor) {
  OrderedJson values = OrderedJson::array();
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (is_complex(tensor.dtype)) {
      const std::complex<double> value = tensor.complex_at(i);
      values.push_back(OrderedJson::array({to_json(value.real()), to_json(value.imag())}));
    } else if (is_float(tensor.dtype)) {
      values.push_back(to_json(shortest(tensor.dtype, tensor.at(i))));
    } else if (tensor.dtype == DType::UInt64) {
      values.push_back(static_cast<uint64_t>(tensor.integer_at(i)));
    } else {
      values.push_back(tensor.integer_at(i));
    }
  }
  return {{"dtype", info(tensor.dtype).name}, {"values", values}};
}

OrderedJson op_to_json(const Trace& trace, int op) {
  const Op& entry = trace.ops[op];
  OrderedJson json = {{"site", entry.site}};
  for (const auto& [key, number] : {std::pair{"body", entry.body}, {"forward", entry.forward}}) {
    if (number != kNone) {
      json[key] = number;
    }
  }
  if (entry.iteration != kNone) {
    json["iteration"] = trace.iteration(op);
  }
  json["operands"] = OrderedJson::array();
  for (const View& operand : trace.operands(op)) {
    json["operands"].push_back(to_json(trace, operand));
  }
  json["results"] = OrderedJson::array();
  for (const Result& result : trace.results(op)) {
    OrderedJson fields = to_json(trace, result.view);
    fields["dtype"] = info(trace.type(result.view).dtype).name;
    if (result.base != kNone) {
      fields["base"] = result.base;
    }
    if (result.recorded) {
      fields["recorded"] = to_json(*result.recorded);
    }
    json["results"].push_back(fields);
  }
  return json;
}

}  // namespace

// Each entry of a list gets one line, so that a person can read the file.
void write_text_form(const Trace& trace, const std::string& path) {
  int64_t elements = 0;
  for (const StoredTensor& stored : trace.tensors) {
    elements += stored.tensor.size();
  }
  require(elements <= kMostElements, elements, " elements are too many for the text form; use .h5");

  OrderedJson json = {{"summary", to_json(trace.summary)}};
  for (const StoredTensor& stored : trace.tensors) {
    json["tensors"].push_back(tensor_to_json(stored.tensor));
    if (stored.excerpt) {
      json["tensors"].back()["excerpt"] = to_json(*stored.excerpt);
    }
  }
  json.update(graph_to_json(trace));
  json["ops"] = OrderedJson::array();
  for (int op = 0; op < trace.op_count(); ++op) {
    json["ops"].push_back(op_to_json(trace, op));
  }

  std::ofstream file(path);
  const char* separator = "{\n";
  for (const auto& [key, value] : json.items()) {
    file << std::exchange(separator, ",\n") << "  \"" << key << "\": ";
    if (!value.is_array() || value.empty()) {
      file << dump_line(value);
      continue;
    }
    for (size_t i = 0; i < value.size(); ++i) {
      file << (i == 0 ? "[\n    " : ",\n    ") << dump_line(value[i]);
    }
    file << "\n  ]";
  }
  file << "\n}\n";
  file.close();
  require(file.good(), std::strerror(errno));
}

}  // namespace nanhunt
