#pragma once

// Moments in 16 and 8 bits, one element at a time, on the bits of fp32 values. `docs/cpp.md`
// describes the formats. Integer arithmetic alone, so that every processor agrees.

#include <cstdint>

#include "arithmetic/formats.h"

namespace tierflow::cpu_adam {

TIERFLOW_INLINE std::uint32_t scramble(std::uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

/// Rounds up with a probability that makes it unbiased, or else to nearest. The dice are a function
/// of the step, the moment and the element's index in its tensor, so they need no state.
struct Rounding {
  bool stochastic = false;
  std::uint32_t seed = 0;
  std::uint32_t first_index = 0;  ///< That of the element at offset 0.

  static TIERFLOW_INLINE Rounding of(std::uint32_t step, int moment, std::uint32_t first_index) {
    return {true, scramble(2 * step + moment), first_index};
  }

  /// The magnitude without its `dropped` low bits. A denormal becomes zero, and NaN canonical.
  [[nodiscard]] TIERFLOW_INLINE std::uint32_t round(std::uint32_t bits, std::uint32_t dropped,
                                                    std::uint32_t offset) const {
    std::uint32_t size = bits & kMagnitudeMask;
    size = size < kSmallestNormalBits ? 0 : size;
    size = size > kInfinityBits ? kNanBits : size;
    const std::uint32_t dice = scramble((first_index + offset) * 0x9e3779b9U + seed);
    const std::uint32_t mask = stochastic ? dropped : 0;
    const std::uint32_t half = stochastic ? 0 : dropped / 2;
    return (size + ((dice & mask) | half)) & ~dropped;
  }
};

TIERFLOW_INLINE std::uint16_t to_bf16_moment(std::uint32_t bits, Rounding rounding,
                                             std::uint32_t offset) {
  return static_cast<std::uint16_t>(
      ((bits & ~kMagnitudeMask) | rounding.round(bits, 0xffffU, offset)) >> 16);
}

/// A level is a magnitude's exponent with three bits of its mantissa. A code counts levels up from
/// the block's base, and 0 is zero. The first codes of a block give their lowest bit to its scale,
/// which is the exponent of its largest element.
class Int8Moment {
 public:
  static constexpr std::uint32_t kScaleBits = 8;

  /// The second moment has no sign, and so twice the codes.
  TIERFLOW_INLINE explicit Int8Moment(int moment)
      : codes_(moment == 0 ? 128 : 256), least_code_(moment == 0 ? 0 : 1) {}

  static TIERFLOW_INLINE std::uint32_t level(std::uint32_t bits, Rounding rounding,
                                             std::uint32_t offset, std::uint32_t position) {
    return rounding.round(bits, position < kScaleBits ? 0x1fffffU : 0xfffffU, offset) >> 20;
  }

  [[nodiscard]] TIERFLOW_INLINE std::uint32_t scale_for(std::uint32_t top_level) const {
    return (top_level < codes_ ? codes_ : top_level) / 8;
  }

  /// Without the scale's bit. Below its range a first moment becomes zero, and a second the least
  /// code, so that no step grows.
  [[nodiscard]] TIERFLOW_INLINE std::uint32_t encode(std::uint32_t bits, std::uint32_t level,
                                                     std::uint32_t scale,
                                                     std::uint32_t position) const {
    const std::uint32_t least = position < kScaleBits ? 2 * least_code_ : least_code_;
    const std::uint32_t sign = (bits >> 24) & codes_ & 0x80U;
    const std::uint32_t below = level == 0 ? 0 : least;
    return level > base(scale) ? (level - base(scale)) | sign : below;
  }

  [[nodiscard]] TIERFLOW_INLINE std::uint32_t decode(std::uint32_t byte, std::uint32_t scale,
                                                     std::uint32_t position) const {
    const std::uint32_t code = byte & (position < kScaleBits ? codes_ - 2 : codes_ - 1);
    return code == 0 ? 0 : (base(scale) + code) << 20 | (byte & codes_ & 0x80U) << 24;
  }

  static TIERFLOW_INLINE std::uint32_t scale_bit(std::uint32_t scale, std::uint32_t position) {
    return position < kScaleBits ? (scale >> position) & 1U : 0;
  }

  static TIERFLOW_INLINE std::uint32_t scale_of(const std::uint8_t* block) {
    std::uint32_t scale = 0;
    for (std::uint32_t i = 0; i < kScaleBits; ++i) scale |= (block[i] & 1U) << i;
    return scale;
  }

 private:
  [[nodiscard]] TIERFLOW_INLINE std::uint32_t base(std::uint32_t scale) const {
    return 8 * (scale + 1) - codes_;
  }

  std::uint32_t codes_;
  std::uint32_t least_code_;
};

}  // namespace tierflow::cpu_adam
