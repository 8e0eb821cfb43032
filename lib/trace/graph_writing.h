// The JSON that the writers of the two forms share, and the writers themselves.
#pragma once

#include <nlohmann/json.hpp>

#include "graph/trace.h"

namespace nanhunt {

using OrderedJson = nlohmann::ordered_json;

OrderedJson to_json(double value);
OrderedJson to_json(std::complex<double> value);
OrderedJson to_json(const Counts& counts);
OrderedJson to_json(const Excerpt& excerpt);
OrderedJson to_json(const Summary& summary);
// The shape, and the strides and offset where they are not the defaults.
OrderedJson to_json(const Layout& layout);
OrderedJson to_json(const Trace& trace, const View& view);

OrderedJson body_to_json(const Body& body);
// All of the graph but its tensors.
OrderedJson graph_to_json(const Trace& trace);
std::string dump_line(const OrderedJson& json);

// Builds a JSON object without the fields that have their default value.
class JsonObjectBuilder {
 public:
  explicit JsonObjectBuilder(OrderedJson::initializer_list_t fields = {})
      : json_(OrderedJson::object(fields)) {}

  template <typename Value>
  JsonObjectBuilder& unless(const char* key, const Value& value, const Value& absent = {}) {
    return value == absent ? *this : set(key, value);
  }
  template <typename Value>
  JsonObjectBuilder& if_known(const char* key, const std::optional<Value>& value) {
    return value ? set(key, to_json(*value)) : *this;
  }
  JsonObjectBuilder& set(const char* key, OrderedJson value) {
    json_[key] = std::move(value);
    return *this;
  }
  const OrderedJson& json() const { return json_; }

 private:
  OrderedJson json_;
};

// Their error messages lack the file's name, which write.cpp puts in front.
void write_text_form(const Trace& trace, const std::string& path);
void write_hdf5_form(const Trace& trace, const std::string& path);

}  // namespace nanhunt
