// The Fourier transform in float64: radix 2, and Bluestein's convolution for other lengths.
#include <bit>

#include "cpu/kernel_call.h"
#include "kernels/functors.h"

namespace nanhunt::cpu {
namespace {

using Complex = std::complex<double>;
constexpr functors::Mul kTimes;

// The forward transform of a power of two.
class Radix2 {
 public:
  explicit Radix2(int64_t length) : length_(length), twiddles_(length / 2) {
    for (int64_t i = 0; i < length / 2; ++i) {
      twiddles_[i] = std::polar(1.0, -2 * kPi * static_cast<double>(i) / length);
    }
  }

  int64_t length() const { return length_; }

  void transform(Complex* line) const {
    reverse_bits(line);
    for (int64_t half = 1; half < length_; half *= 2) {
      const int64_t step = length_ / (2 * half);
      for (Complex* pair = line; pair < line + length_; pair += 2 * half) {
        for (int64_t i = 0; i < half; ++i) {
          const Complex odd = kTimes(pair[half + i], twiddles_[i * step]);
          pair[half + i] = pair[i] - odd;
          pair[i] += odd;
        }
      }
    }
  }

 private:
  void reverse_bits(Complex* line) const {
    int64_t reversed = 0;
    for (int64_t i = 1; i < length_; ++i) {
      int64_t bit = length_ / 2;
      for (; (reversed & bit) != 0; bit /= 2) {
        reversed ^= bit;
      }
      reversed |= bit;
      if (i < reversed) {
        std::swap(line[i], line[reversed]);
      }
    }
  }

  int64_t length_;
  std::vector<Complex> twiddles_;
};

// The forward transform of any length.
class Fourier {
 public:
  explicit Fourier(int64_t length)
      : length_(length),
        radix2_(std::has_single_bit<uint64_t>(length) ? length
                                                      : std::bit_ceil<uint64_t>(2 * length - 1)) {
    if (radix2_.length() == length) {
      return;
    }
    filter_.resize(radix2_.length());
    int64_t square = 0;  // Modulo two lengths, which keeps the angle exact.
    for (int64_t i = 0; i < length; ++i) {
      chirp_.push_back(std::polar(1.0, -kPi * static_cast<double>(square) / length));
      filter_[i] = std::conj(chirp_[i]) / static_cast<double>(radix2_.length());
      filter_[(radix2_.length() - i) % radix2_.length()] = filter_[i];
      square = (square + 2 * i + 1) % (2 * length);
    }
    radix2_.transform(filter_.data());
  }

  void transform(Complex* line) const {
    if (chirp_.empty()) {
      radix2_.transform(line);
      return;
    }
    std::vector<Complex> work(filter_.size());
    std::transform(line, line + length_, chirp_.begin(), work.begin(), kTimes);
    radix2_.transform(work.data());
    std::ranges::transform(work, filter_, work.begin(), kTimes);
    // The inverse is the forward transform with its frequencies reversed.
    std::reverse(work.begin() + 1, work.end());
    radix2_.transform(work.data());
    std::transform(chirp_.begin(), chirp_.end(), work.begin(), line, kTimes);
  }

 private:
  int64_t length_;
  Radix2 radix2_;
  std::vector<Complex> chirp_;
  std::vector<Complex> filter_;
};

void transform_in_place(ThreadPool& threads, const Tensor& lines, bool inverse) {
  const int64_t length = lines.shape().back();
  const Fourier fourier(length);
  threads.split(lines.size() / length, length, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      Complex* line = lines.data<Complex>() + number * length;
      if (std::any_of(line, line + length, [](Complex x) { return classify(x) != kFinite; })) {
        std::fill_n(line, length, Complex(NAN, NAN));
        continue;
      }
      if (inverse) {
        std::reverse(line + 1, line + length);
      }
      fourier.transform(line);
    }
  });
}

}  // namespace

TensorRef plan_fft(const KernelCall& call) {
  TensorRef result = call.packed_result(DType::Complex128);
  copy(call.plan, call.args[0], result);
  call.plan.add_kernel(
      {}, result, [inverse = call.node.inverse](ThreadPool& threads, auto, const Tensor& lines) {
        transform_in_place(threads, lines, inverse);
      });
  return result;
}

}  // namespace nanhunt::cpu
