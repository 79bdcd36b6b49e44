#include "tierflow/cpu_adam/arguments.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <stdexcept>
#include <string>

#include "arithmetic/float_mode.h"
#include "arithmetic/formats.h"

namespace tierflow::cpu_adam {
namespace {

/// An unused, empty field stays empty.
template <class Byte>
std::span<Byte> cut(std::span<Byte> field, std::size_t bytes_each, std::size_t first,
                    std::size_t count) {
  if (field.empty() || bytes_each == 0) return field;
  const std::size_t elements = field.size() / bytes_each;
  if (first > elements || count > elements - first) {
    throw std::invalid_argument("cannot take " + std::to_string(count) + " elements from " +
                                std::to_string(first) + " on, out of " + std::to_string(elements));
  }
  return field.subspan(first * bytes_each, count * bytes_each);
}

}  // namespace

Update Update::slice(std::size_t first, std::size_t count) const {
  Update part = *this;
  part.weight = cut(weight, element_bytes(weight_type), first, count);
  part.remainder = cut(remainder, remainder_bytes(weight_type), first, count);
  part.moment1 = cut(moment1, moment_bytes(moment_type), first, count);
  part.moment2 = cut(moment2, moment_bytes(moment_type), first, count);
  part.first_element += first;
  part.gradient = cut(gradient, element_bytes(gradient_type), first, count);
  return part;
}

Accumulation Accumulation::slice(std::size_t first, std::size_t count) const {
  Accumulation part = *this;
  part.total = cut(total, element_bytes(total_type), first, count);
  part.remainder = cut(remainder, remainder_bytes(DType::bf16), first, count);
  part.incoming = cut(incoming, element_bytes(incoming_type), first, count);
  return part;
}

void Summary::merge(const Summary& other) {
  for (std::size_t bin = 0; bin < std::size(bins); ++bin) bins[bin] += other.bins[bin];
  max_magnitude_bits = std::max(max_magnitude_bits, other.max_magnitude_bits);
  overflowed |= other.overflowed;
}

double Summary::sum_of_squares() const {
  if (max_magnitude_bits > kInfinityBits) return std::numeric_limits<double>::quiet_NaN();
  if (overflowed != 0) return std::numeric_limits<double>::infinity();
  return in_default_float_mode([this] {
    double sum = 0;
    double unit = 0x1p-150;  // The last place of an fp32 mantissa at biased exponent 0.
    for (const std::uint64_t bin : bins) {
      sum += static_cast<double>(bin) * unit;
      unit *= 0x1p8;
    }
    return sum;
  });
}

float Summary::max_magnitude() const { return std::bit_cast<float>(max_magnitude_bits); }

bool Summary::finite() const { return max_magnitude_bits < kInfinityBits; }

}  // namespace tierflow::cpu_adam
