#include "checkpoint/header.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "trace/json_fields.h"

namespace nanhunt {
namespace {

constexpr std::string_view kMetadata = "__metadata__";

// Passed on as it is, so that the file is not reported as damaged.
class UnknownType : public Error {
 public:
  using Error::Error;
};

// Takes the values of {"name": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}, ...}.
class HeaderReader {
 public:
  void take(const JsonPath& path, const Json& value) {
    if (path.empty()) {
      require(value.is_object(), "it is no JSON object");
    } else if (path.size() == 1) {
      start_member(path[0], value);
    } else if (path[0] == kMetadata) {
      require(value.is_string(), "its metadata holds more than text");
    } else if (path.size() == 2) {
      take_field(path[1], value);
    } else if (path[1] == "shape") {
      check(entry_->shape.size() < kMaxRank, "has more than ", kMaxRank, " axes");
      entry_->shape.push_back(as_size(path[1], value));
    } else if (path[1] == "data_offsets") {
      check(offsets_.size() < 2, "needs two data_offsets");
      offsets_.push_back(as_size(path[1], value));
    }
  }

  std::vector<HeaderEntry> finish() {
    finish_entry();
    return std::move(entries_);
  }

 private:
  template <typename... Parts>
  void check(bool condition, const Parts&... parts) const {
    if (!condition) {
      fail("the tensor ", in_quotes(entry_->name), " ", parts...);
    }
  }

  int64_t as_size(const std::string& field, const Json& value) const {
    check(value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX, "has a value in its ",
          field, " that is no whole number from 0 to 2^63 - 1");
    return value.get<int64_t>();
  }

  void start_member(const std::string& name, const Json& value) {
    finish_entry();
    if (name == kMetadata) {
      require(!std::exchange(has_metadata_, true), "it has ", kMetadata, " twice");
      require(value.is_object() || value.is_null(), "its metadata is no JSON object");
      return;
    }
    entry_ = &entries_.emplace_back();
    entry_->name = name;
    check(value.is_object(), "is no JSON object");
  }

  void take_field(const std::string& field, const Json& value) {
    if (std::ranges::count(kFields, field) == 0) {
      return;
    }
    check(fields_.insert(field).second, "has its ", field, " twice");
    if (field != "dtype") {
      check(value.is_array(), "needs a list as its ", field);
      return;
    }
    check(value.is_string(), "needs text as its dtype");
    const auto& code = value.get_ref<const std::string&>();
    entry_->type = find_element_type(code);
    if (entry_->type == nullptr) {
      throw UnknownType(cat("cannot be checked: the tensor ", in_quotes(entry_->name),
                            " has the unknown element type ", in_quotes(code)));
    }
  }

  void finish_entry() {
    if (entry_ == nullptr) {
      return;
    }
    for (const char* field : kFields) {
      check(fields_.contains(field), "has no ", field);
    }
    check(offsets_.size() == 2, "needs two data_offsets");
    entry_->begin = offsets_[0];
    entry_->end = offsets_[1];
    check(entry_->begin <= entry_->end, "ends before it begins");
    try {
      validate_shape(entry_->shape);
    } catch (const Error& error) {
      check(false, "is too large: ", error.what());
    }
    const int64_t bits = element_count(entry_->shape) * entry_->type->bits;
    check(bits % 8 == 0, "does not fill whole bytes");
    const int64_t bytes = entry_->end - entry_->begin;
    check(bytes == bits / 8, "needs ", bits / 8, " bytes for its shape, but its offsets span ",
          bytes);
    entry_ = nullptr;
    fields_.clear();
    offsets_.clear();
  }

  static constexpr std::array<const char*, 3> kFields = {"dtype", "shape", "data_offsets"};

  std::vector<HeaderEntry> entries_;
  bool has_metadata_ = false;
  // The entry that is being read, and the fields and offsets seen in it so far.
  HeaderEntry* entry_ = nullptr;
  std::set<std::string> fields_;
  std::vector<int64_t> offsets_;
};

// Sorts the entries by their data, and gives its size. As in the safetensors library, each byte
// must belong to exactly one tensor.
int64_t sort_and_check_offsets(std::vector<HeaderEntry>& entries) {
  std::ranges::sort(entries, {}, &HeaderEntry::name);
  if (const auto duplicate = std::ranges::adjacent_find(entries, {}, &HeaderEntry::name);
      duplicate != entries.end()) {
    fail("it has the tensor ", in_quotes(duplicate->name), " twice");
  }
  std::ranges::stable_sort(
      entries, {}, [](const HeaderEntry& entry) { return std::pair(entry.begin, entry.end); });
  int64_t end = 0;
  for (size_t i = 0; i < entries.size(); end = entries[i++].end) {
    const HeaderEntry& entry = entries[i];
    if (entry.begin < end) {
      fail("the tensors ", in_quotes(entries[i - 1].name), " and ", in_quotes(entry.name),
           " overlap");
    }
    if (entry.begin > end) {
      fail("no tensor has the bytes from ", end, " to ", entry.begin, ", where ",
           in_quotes(entry.name), " begins");
    }
  }
  return end;
}

std::string shard_path(const std::string& name) {
  const std::filesystem::path path(name.size() < PATH_MAX ? name : "");
  if (path.empty() || name.find('\0') != std::string::npos || path.is_absolute() ||
      std::find(path.begin(), path.end(), "..") != path.end()) {
    fail("the shard ", in_quotes(name), " is no file in the index's folder");
  }
  return path.lexically_normal().string();
}

}  // namespace

int64_t header_size(std::string_view start, int64_t file_bytes) {
  require(file_bytes >= kSizeFieldBytes, "is cut short: it ends before its header");
  uint64_t size = 0;
  for (size_t i = kSizeFieldBytes; i-- > 0;) {
    size = size << 8 | static_cast<uint8_t>(start[i]);
  }
  require(size <= kMaxHeaderBytes, "is damaged, or no safetensors file: it states a header of ",
          size, " bytes, and the format's limit is ", kMaxHeaderBytes);
  require(size > 0, "is damaged, or no safetensors file: it starts with zeros");
  require(static_cast<int64_t>(size) <= file_bytes - kSizeFieldBytes,
          "is cut short: it ends within its header of ", size, " bytes");
  return static_cast<int64_t>(size);
}

std::vector<HeaderEntry> parse_header(std::string_view text, int64_t data_bytes) {
  std::vector<HeaderEntry> entries;
  int64_t needed = 0;
  try {
    HeaderReader reader;
    walk_json(text, [&](const JsonPath& path, const Json& value) { reader.take(path, value); });
    entries = reader.finish();
    needed = sort_and_check_offsets(entries);
  } catch (const UnknownType&) {
    throw;
  } catch (const Error& error) {
    fail("has a damaged header: ", error.what());
  }
  require(needed <= data_bytes,
          "is cut short, as by an unfinished download or save: its tensors need ", needed,
          " bytes, and it has ", data_bytes);
  require(needed == data_bytes, "is damaged: its tensors need ", needed, " bytes, but it has ",
          data_bytes);
  return entries;
}

WeightMap parse_index(std::string_view text) {
  WeightMap shards;
  bool has_map = false;
  const auto take = [&](const JsonPath& path, const Json& value) {
    if (path.empty() || path[0] != "weight_map") {
      return;
    }
    if (path.size() == 1) {
      require(!std::exchange(has_map, true), "it has its weight_map twice");
      require(value.is_object(), "its weight_map is no JSON object");
    } else if (!value.is_string()) {
      fail("the shard of ", in_quotes(path[1]), " is no file name");
    } else if (!shards.emplace(path[1], shard_path(value.get<std::string>())).second) {
      fail("it has the tensor ", in_quotes(path[1]), " twice");
    }
  };
  try {
    walk_json(text, take);
    require(!shards.empty(), "it has no weight_map that names a tensor");
  } catch (const Error& error) {
    fail("is not a valid index: ", error.what());
  }
  return shards;
}

std::string in_quotes(std::string_view text) {
  constexpr size_t kMostBytes = 200;
  // As JSON, since a message would end at a zero byte.
  return Json(text.substr(0, kMostBytes)).dump(-1, ' ', false, Json::error_handler_t::ignore) +
         (text.size() > kMostBytes ? "..." : "");
}

}  // namespace nanhunt
