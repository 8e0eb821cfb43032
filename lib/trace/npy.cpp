#include "trace/npy.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "tensor/error.h"
#include "trace/hash.h"

namespace nanhunt {
namespace {

constexpr size_t kLongestStem = 220;

char type_letter(DType dtype) {
  if (is_inexact(dtype)) {
    return is_complex(dtype) ? 'c' : 'f';
  }
  if (dtype == DType::Bool) {
    return 'b';
  }
  return is_signed_integer(dtype) ? 'i' : 'u';
}

std::string header(const Tensor& tensor) {
  std::string fields = cat("{'descr': '<", type_letter(tensor.dtype), info(tensor.dtype).bytes,
                           "', 'fortran_order': False, 'shape': (");
  for (const int64_t length : tensor.shape()) {
    fields += cat(length, ",");
  }
  fields += ")}";
  const std::string magic("\x93NUMPY\x01\x00", 8);
  fields.append(63 - (magic.size() + 2 + fields.size()) % 64, ' ').push_back('\n');
  return magic + static_cast<char>(fields.size() % 256) + static_cast<char>(fields.size() / 256) +
         fields;
}

}  // namespace

void write_npy(const Tensor& tensor, const std::string& path) {
  if (is_narrow_float(tensor.dtype) && tensor.dtype != DType::Float16) {
    write_npy(Tensor::from_values(DType::Float32, tensor.shape(), tensor.values()), path);
    return;
  }
  std::ofstream file(path, std::ios::binary);
  file << header(tensor);
  const int64_t width = info(tensor.dtype).bytes;
  const char* buffer = reinterpret_cast<const char*>(tensor.memory.get());
  if (tensor.layout.is_row_major()) {
    file.write(buffer + tensor.layout.offset * width, tensor.bytes());
  } else {
    for_each_position(tensor.layout, [&](int64_t at) { file.write(buffer + at * width, width); });
  }
  file.close();
  require(file.good(), path, " cannot be written: ", std::strerror(errno));
}

std::string npy_file_name(const std::string& name) {
  constexpr std::string_view kReserved = "%/\\:*?\"<>|";
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string stem;
  for (const char letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < ' ' || byte == 0x7F || kReserved.find(letter) != std::string_view::npos) {
      stem += {'%', kDigits[byte / 16], kDigits[byte % 16]};
    } else {
      stem += letter;
    }
  }
  if (stem.size() > kLongestStem) {
    stem = cat(stem.substr(0, kLongestStem), "-", std::hex, hash_bytes(name.data(), name.size()));
  }
  return stem + ".npy";
}

}  // namespace nanhunt
