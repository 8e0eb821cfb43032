#include <hdf5.h>

#include <cstring>
#include <iomanip>

#include "tensor/error.h"
#include "trace/graph_writing.h"
#include "trace/hash.h"
#include "trace/hdf5_file.h"

namespace nanhunt {
namespace {

constexpr hsize_t kAlignment = 64;

class Hdf5Writer {
 public:
  explicit Hdf5Writer(const std::string& path) {
    H5dont_atexit();
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    const hid_t access = kept(H5Pcreate(H5P_FILE_ACCESS));
    H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18);
    H5Pset_alignment(access, 1, kAlignment);
    H5Pset_file_locking(access, false, true);
    // Without clock times, the same trace gives the same bytes.
    const hid_t creation = kept(H5Pcreate(H5P_FILE_CREATE));
    H5Pset_obj_track_times(creation, false);
    dataset_creation_ = kept(H5Pcreate(H5P_DATASET_CREATE));
    H5Pset_obj_track_times(dataset_creation_, false);
    file_ = kept(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, creation, access));
  }
  ~Hdf5Writer() { close_all(); }
  Hdf5Writer(const Hdf5Writer&) = delete;
  Hdf5Writer& operator=(const Hdf5Writer&) = delete;

  template <typename Items>
  void add_hashed(const char* name, hid_t type, const Items& items) {
    const hid_t dataset = add_dataset(name, type, items.size());
    write_part(dataset, type, 0, items.size(), items.data());
    const uint64_t hash = hash_bytes(items.data(), items.size() * sizeof(items[0]));
    const hid_t attribute = kept(H5Acreate2(dataset, "xxh3", H5T_NATIVE_UINT64,
                                            kept(H5Screate(H5S_SCALAR)), H5P_DEFAULT, H5P_DEFAULT));
    check(H5Awrite(attribute, H5T_NATIVE_UINT64, &hash));
  }

  template <typename Row, typename Cell>
  void add_column(const char* name, const std::vector<Row>& rows, Cell cell) {
    std::vector<int64_t> cells;
    cells.reserve(rows.size());
    for (const Row& row : rows) {
      cells.push_back(std::invoke(cell, row));
    }
    add_hashed(name, H5T_NATIVE_INT64, cells);
  }

  // Gives the "tensors" entry of the graph's JSON.
  OrderedJson add_tensors(const std::vector<StoredTensor>& tensors) {
    const auto padded = [](const Tensor& tensor) {
      return (tensor.bytes() + kAlignment - 1) / kAlignment * kAlignment;
    };
    hsize_t total = 0;
    for (const StoredTensor& stored : tensors) {
      total += padded(stored.tensor);
    }
    const hid_t dataset = add_dataset("tensors", H5T_NATIVE_UCHAR, total);
    OrderedJson entries = OrderedJson::array();
    hsize_t offset = 0;
    for (const StoredTensor& stored : tensors) {
      const Tensor& tensor = stored.tensor;
      const std::byte* data = tensor.memory.get() + tensor.layout.offset * info(tensor.dtype).bytes;
      write_part(dataset, H5T_NATIVE_UCHAR, offset, tensor.bytes(), data);
      const uint64_t hash = hash_bytes(data, tensor.bytes());
      entries.push_back({{"dtype", info(tensor.dtype).name},
                         {"size", tensor.size()},
                         {"offset", offset},
                         {"xxh3", cat(std::hex, std::setw(16), std::setfill('0'), hash)}});
      if (stored.excerpt) {
        entries.back()["excerpt"] = to_json(*stored.excerpt);
      }
      offset += padded(tensor);
    }
    return entries;
  }

  void finish() {
    check(H5Fflush(file_, H5F_SCOPE_GLOBAL));
    check(close_all());
  }

 private:
  static void check(int64_t status) {
    if (status < 0) {
      fail(errno == 0 ? "the HDF5 library failed" : std::strerror(errno));
    }
  }

  hid_t kept(hid_t id) {
    check(id);
    return open_.emplace_back(id);
  }

  int close_all() {
    int status = 0;
    for (; !open_.empty(); open_.pop_back()) {
      status = std::min(status, H5Idec_ref(open_.back()));
    }
    return status;
  }

  hid_t add_dataset(const char* name, hid_t type, hsize_t size) {
    const hid_t space = kept(H5Screate_simple(1, &size, nullptr));
    return kept(H5Dcreate2(file_, name, type, space, H5P_DEFAULT, dataset_creation_, H5P_DEFAULT));
  }

  void write_part(hid_t dataset, hid_t type, hsize_t first, hsize_t size, const void* data) {
    if (size > 0) {
      const hid_t part = kept(H5Dget_space(dataset));
      check(H5Sselect_hyperslab(part, H5S_SELECT_SET, &first, nullptr, &size, nullptr));
      const hid_t source = kept(H5Screate_simple(1, &size, nullptr));
      check(H5Dwrite(dataset, type, source, part, H5P_DEFAULT, data));
    }
  }

  std::vector<hid_t> open_;
  hid_t file_ = H5I_INVALID_HID;
  hid_t dataset_creation_ = H5I_INVALID_HID;
};

void add_ops(Hdf5Writer& file, const Trace& trace) {
  file.add_column("op_site", trace.ops, &Op::site);
  file.add_column("op_body", trace.ops, &Op::body);
  file.add_column("op_forward", trace.ops, &Op::forward);
  file.add_column("op_iteration", trace.ops, &Op::iteration);
  file.add_column("op_operands", trace.ops, &Op::operand_count);
  file.add_column("op_results", trace.ops, &Op::result_count);
  file.add_column("operand_value", trace.all_operands, &View::value);
  file.add_column("operand_layout", trace.all_operands, &View::view_type);
  file.add_column("operand_offset", trace.all_operands, &View::offset);
}

void add_results(Hdf5Writer& file, const std::vector<Result>& results) {
  file.add_column("result_layout", results, [](const Result& row) { return row.view.view_type; });
  file.add_column("result_offset", results, [](const Result& row) { return row.view.offset; });
  file.add_column("result_base", results, &Result::base);
  std::vector<Counts> counts;
  std::vector<double> magnitudes;
  counts.reserve(results.size());
  magnitudes.reserve(results.size());
  for (const Result& result : results) {
    counts.push_back(result.recorded.value_or(Counts{kNone, kNone, kNone, kNone}));
    magnitudes.push_back(counts.back().max_abs);
  }
  file.add_column("result_nan", counts, &Counts::nan);
  file.add_column("result_posinf", counts, &Counts::posinf);
  file.add_column("result_neginf", counts, &Counts::neginf);
  file.add_hashed("result_max_abs", H5T_NATIVE_DOUBLE, magnitudes);
}

}  // namespace

void write_hdf5_form(const Trace& trace, const std::string& path) {
  errno = 0;
  Hdf5Writer file(path);
  file.add_hashed(kSummaryDataset, H5T_NATIVE_UCHAR, dump_line(to_json(trace.summary)));
  OrderedJson graph = graph_to_json(trace);
  graph["tensors"] = file.add_tensors(trace.tensors);
  graph["layouts"] = OrderedJson::array();
  for (const auto& [type, strides] : trace.view_types) {
    graph["layouts"].push_back(
        {{"dtype", info(type.dtype).name}, {"shape", type.shape}, {"strides", strides}});
  }
  graph["iterations"] = trace.iterations;
  file.add_hashed("graph", H5T_NATIVE_UCHAR, dump_line(graph));
  add_ops(file, trace);
  add_results(file, trace.all_results);
  file.finish();
}

}  // namespace nanhunt
