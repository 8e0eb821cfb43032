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

// All of the graph but its tensors.
OrderedJson graph_to_json(const Trace& trace);
std::string dump_line(const OrderedJson& json);

// Their errors continue a sentence about the file.
void write_text_form(const Trace& trace, const std::string& path);
void write_hdf5_form(const Trace& trace, const std::string& path);

}  // namespace nanhunt
