#include "trace/hdf5_file.h"

#include <hdf5.h>

#include <cstring>

#include "graph/limits.h"
#include "trace/hash.h"
#include "trace/readers.h"

namespace nanhunt {
namespace {

constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";
constexpr size_t kSuperblockBytes = 48;
constexpr int64_t kBestDeflateRatio = 1100;
constexpr int64_t kLargestAlignment = 16;
// The time limit of LibraryGuard: far more than an intact file takes, compressed or not.
constexpr int kLeastSeconds = 10;
constexpr size_t kBytesPerSecond = 200'000;

// Closes an HDF5 object.
class Handle {
 public:
  explicit Handle(hid_t id) : id_(id) {}
  ~Handle() {
    if (id_ >= 0) {
      H5Idec_ref(id_);
    }
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

bool has_checksums(const MappedFile& file) {
  return file.text()[8] >= 2;
}

// HDF5 reports every problem as "unable to open file", so check for truncation, the usual one,
// first.
void require_complete(const MappedFile& file) {
  require(file.size >= kSuperblockBytes, "it is truncated inside its header");
  const std::string_view header = file.text();
  const bool old_layout = !has_checksums(file);
  const size_t address_bytes = static_cast<uint8_t>(header[old_layout ? 13 : 9]);
  if (address_bytes != sizeof(uint64_t) || header[8] == 1) {
    return;
  }
  uint64_t expected = 0;
  std::memcpy(&expected, &header[old_layout ? 40 : 28], sizeof expected);
  require(expected <= file.size, "it is truncated, with ", file.size, " of its ", expected,
          " bytes");
}

class Dataset {
 public:
  Dataset(hid_t file, const char* name, size_t file_size) : name_(name), id_(open(file, name)) {
    const Handle creation(H5Dget_create_plist(id_));
    const Handle space(H5Dget_space(id_));
    const Handle type(H5Dget_type(id_));
    require(creation >= 0 && space >= 0 && type >= 0, "its part '", name, "' is unreadable");
    require(H5Pget_layout(creation) != H5D_VIRTUAL && H5Pget_external_count(creation) == 0,
            "its part '", name, "' lies in another file");
    const H5T_class_t kind = H5Tget_class(type);
    element_bytes_ = static_cast<int64_t>(H5Tget_size(type));
    require((kind == H5T_INTEGER || kind == H5T_FLOAT) && H5Sget_simple_extent_ndims(space) == 1,
            "its part '", name, "' is no list of numbers");
    size_ = H5Sget_simple_extent_npoints(space);
    const int64_t ratio = H5Pget_nfilters(creation) > 0 ? kBestDeflateRatio : 1;
    require(size_ >= 0 && size_ <= static_cast<int64_t>(file_size) * ratio, "its part '", name,
            "' is larger than the file");
  }

  int64_t size() const { return size_; }
  int64_t element_bytes() const { return element_bytes_; }
  haddr_t offset() const { return H5Dget_offset(id_); }

  void read(hid_t type, void* into) const {
    require(size_ == 0 || H5Dread(id_, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, into) >= 0,
            "its part '", name_, "' is unreadable");
  }

  template <typename T>
  std::vector<T> read_checked(hid_t type) const {
    require(size_ <= machine_memory() / static_cast<int64_t>(sizeof(T)), "its part '", name_,
            "' does not fit into memory");
    std::vector<T> contents(size_);
    read(type, contents.data());
    require(hash_bytes(contents.data(), contents.size() * sizeof(T)) == stored_hash(), "its part '",
            name_, "' does not match its hash");
    return contents;
  }

 private:
  static hid_t open(hid_t file, const char* name) {
    H5L_info_t link{};
    require(H5Lget_info(file, name, &link, H5P_DEFAULT) >= 0, "its part '", name,
            "' is missing or unreadable");
    require(link.type == H5L_TYPE_HARD, "its part '", name, "' is a link");
    const hid_t id = H5Dopen2(file, name, H5P_DEFAULT);
    require(id >= 0, "its part '", name, "' is unreadable");
    return id;
  }

  uint64_t stored_hash() const {
    const Handle attribute(H5Aopen(id_, "xxh3", H5P_DEFAULT));
    const Handle type(H5Aget_type(attribute));
    const Handle space(H5Aget_space(attribute));
    uint64_t hash = 0;
    require(attribute >= 0 && H5Tget_class(type) == H5T_INTEGER &&
                H5Sget_simple_extent_npoints(space) == 1 &&
                H5Aread(attribute, H5T_NATIVE_UINT64, &hash) >= 0,
            "its part '", name_, "' has no readable hash");
    return hash;
  }

  const char* name_;
  Handle id_;
  int64_t size_ = 0;
  int64_t element_bytes_ = 0;
};

void configure_library() {
  // After a failed open the library's exit handler can loop and print, and it has nothing to save.
  H5dont_atexit();
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  H5PLset_loading_state(0);
}

}  // namespace

bool has_hdf5_signature(const MappedFile& file) {
  return file.text().starts_with(kSignature) || kSignature.starts_with(file.text());
}

Hdf5File::Hdf5File(const MappedFile& file) : file_(file) {
  require_complete(file);
  configure_library();
  if (!has_checksums(file)) {
    guard_.emplace(file.path + " is damaged: the HDF5 library fails on its structure",
                   kLeastSeconds + static_cast<int>(file.size / kBytesPerSecond));
  }
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  // Cluster file systems often have no locks, and a finished trace is never written again.
  H5Pset_file_locking(access, false, true);
  id_ = H5Fopen(file.path.c_str(), H5F_ACC_RDONLY, access);
  require(id_ >= 0, "its HDF5 structure is unreadable");
  const htri_t is_trace = H5Lexists(id_, kSummaryDataset, H5P_DEFAULT);
  if (is_trace <= 0) {
    H5Fclose(id_);
    require(is_trace == 0, "its HDF5 structure is unreadable");
    throw NotATrace("is an HDF5 file, but not a nanhunt trace");
  }
}

Hdf5File::~Hdf5File() {
  H5Fclose(id_);
}

std::vector<char> Hdf5File::text(const char* name) const {
  return Dataset(id_, name, file_.size).read_checked<char>(H5T_NATIVE_UCHAR);
}

std::vector<int64_t> Hdf5File::integers(const char* name) const {
  return Dataset(id_, name, file_.size).read_checked<int64_t>(H5T_NATIVE_INT64);
}

std::vector<double> Hdf5File::numbers(const char* name) const {
  return Dataset(id_, name, file_.size).read_checked<double>(H5T_NATIVE_DOUBLE);
}

Hdf5File::Bytes Hdf5File::bytes(const char* name) const {
  const Dataset dataset(id_, name, file_.size);
  require(dataset.element_bytes() == 1, "its part '", name, "' is no list of bytes");
  const haddr_t offset = dataset.offset();
  if (offset != HADDR_UNDEF && offset % kLargestAlignment == 0) {
    require(offset <= file_.size && static_cast<size_t>(dataset.size()) <= file_.size - offset,
            "its part '", name, "' reaches past the end of the file");
    return {{file_.memory, file_.memory.get() + offset}, dataset.size()};
  }
  const Tensor copy = Tensor::zeros(DType::UInt8, {dataset.size()});
  dataset.read(H5T_NATIVE_UCHAR, copy.memory.get());
  return {copy.memory, dataset.size()};
}

}  // namespace nanhunt
