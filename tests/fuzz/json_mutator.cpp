// Most changes to the bytes of a trace only break its JSON, so change the parsed tree instead.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "graph/primitive.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

using Json = nlohmann::json;

constexpr auto kIntegers =
    std::to_array<int64_t>({-2, -1, 0, 1, 2, 3, 7, 64, 65, INT32_MAX, int64_t{1} << 32,
                            int64_t{1} << 40, INT64_MAX, INT64_MIN});
constexpr auto kWords = std::to_array<const char*>(
    {"nan",      "inf",   "-inf",   "float16", "bfloat16", "float32", "float64",   "complex64",
     "int8",     "int64", "uint64", "bool",    "sum",      "prod",    "max",       "set",
     "clamp",    "fill",  "drop",   "forward", "backward", "input",   "optimizer", "opaque",
     "external", "fetch", "rule",   "custom",  "batch",    "state",   "loss",      "gradient"});

struct Entry {
  Json* value;
  std::string key;  // Of the nearest object that holds it.
};

// Source text and stacks take up most of a trace, and matter least.
void collect(Json& json, const std::string& key, std::vector<Entry>& entries) {
  entries.push_back({&json, key});
  if (json.is_array() && !json.empty() && (key == "frames" || key == "stacks" || key == "values")) {
    collect(json[entries.size() % json.size()], key + "[]", entries);
  } else if (json.is_structured()) {
    for (const auto& item : json.items()) {
      collect(item.value(), json.is_object() ? item.key() : key, entries);
    }
  }
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  void mutate(Json& root) {
    std::vector<Entry> entries;
    collect(root, "", entries);
    const Entry entry = pick(entries);
    Json& value = *entry.value;
    if (one_in(4)) {
      std::erase_if(entries, [&](const Entry& other) { return other.key != entry.key; });
      value = Json(*pick(entries).value);
    } else if (value.is_string()) {
      value = entry.key == "op" ? std::string(pick(nanhunt::all_primitives()).name) : pick(kWords);
    } else if (value.is_boolean()) {
      value = !value.get<bool>();
    } else if (value.is_number()) {
      mutate_number(value, entries);
    } else if (!value.empty()) {
      mutate_structure(value);
    }
  }

  bool one_in(unsigned count) { return random_() % count == 0; }

 private:
  template <typename List>
  const typename List::value_type& pick(const List& list) {
    return list[random_() % list.size()];
  }

  void mutate_number(Json& value, const std::vector<Entry>& entries) {
    const Json old = value;
    value = one_in(3) ? Json(pick(kWords)) : Json(pick(kIntegers));
    // A length that changes everywhere at once may leave the trace valid.
    if (value.is_number() && one_in(2)) {
      for (const Entry& other : entries) {
        if (other.key == "shape" && *other.value == old) {
          *other.value = value;
        }
      }
    }
  }

  void mutate_structure(Json& value) {
    const auto chosen = std::next(value.begin(), static_cast<int64_t>(random_() % value.size()));
    if (value.is_array() && one_in(2)) {
      value.push_back(Json(*chosen));
    } else {
      value.erase(chosen);
    }
  }

  std::minstd_rand random_;
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  Mutator mutator(seed);
  const auto is_shallow = [](int depth, Json::parse_event_t, Json&) { return depth < 32; };
  Json json = Json::parse(data, data + size, is_shallow, false);
  if (json.is_discarded() || mutator.one_in(16)) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  mutator.mutate(json);
  const std::string text = json.dump();
  if (text.size() > max_size) {
    return size;
  }
  std::copy(text.begin(), text.end(), data);
  return text.size();
}
