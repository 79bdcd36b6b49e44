#pragma once

// Conversions between fp32 and the stored formats. Every store makes NaN canonical, because
// processors disagree on the sign and payload of the NaN that an operation returns.
//
// An update that is small against its weight would be lost in 16 bits, so the optimizer works on an
// fp32 master. A bf16 number is the upper half of an fp32 number, so the master of a bf16 weight is
// not stored whole: the weight serves as its upper half, and a 16-bit remainder holds the rest. The
// weight is rounded to nearest and may thus lie above the master, which is why the remainder is
// signed, and is added to the weight's bits. This saves two bytes a parameter and loses nothing,
// but a remainder means something only beside the weight that it was split from. An fp16 number has
// another exponent than fp32, so there the remainder is the whole master.

#include <cstddef>
#include <cstdint>

#include "arithmetic/lanes.h"
#include "tierflow/optimizer.h"

namespace tierflow::cpu_adam {

inline constexpr std::uint32_t kMagnitudeMask = 0x7fffffff;
inline constexpr std::uint32_t kInfinityBits = 0x7f800000;
inline constexpr std::uint32_t kNanBits = 0x7fc00000;
inline constexpr std::uint32_t kSmallestNormalBits = 0x00800000;

template <class Lanes>
struct Formats {
  using Float = typename Lanes::Float;
  using Bits = typename Lanes::Bits;

  static TIERFLOW_INLINE Bits magnitude(Float x) {
    return Lanes::as_bits(x) & Bits(kMagnitudeMask);
  }

  /// The bits of `x` in `type`, rounded to nearest even.
  static TIERFLOW_INLINE Bits narrow(DType type, Float x) {
    if (type == DType::fp16) return to_fp16(x);
    const Bits bits = canonical(x);
    if (type == DType::fp32) return bits;
    return (bits + Bits(0x7fffU) + ((bits >> 16) & Bits(1U))) >> 16;
  }

  static TIERFLOW_INLINE Float widen(DType type, Bits bits) {
    if (type == DType::fp16) return from_fp16(bits);
    return Lanes::as_float(type == DType::fp32 ? bits : bits << 16);
  }

  static TIERFLOW_INLINE Float load(DType type, const std::byte* base, std::size_t index) {
    if (type == DType::fp32) return Lanes::as_float(Lanes::load32(base + 4 * index));
    if constexpr (ConvertsFp16<Lanes>) {
      if (type == DType::fp16) return Lanes::load_fp16(base + 2 * index);
    }
    if (type == DType::bf16) return Lanes::as_float(load_high16(base + 2 * index));
    return from_fp16(Lanes::load16(base + 2 * index));
  }

  /// Returns the value as stored.
  static TIERFLOW_INLINE Float store(DType type, std::byte* base, std::size_t index, Float x) {
    if constexpr (ConvertsFp16<Lanes>) {
      if (type == DType::fp16) {
        Lanes::store_fp16(base + 2 * index, Lanes::as_float(canonical(x)));
        return Lanes::load_fp16(base + 2 * index);
      }
    }
    const Bits bits = narrow(type, x);
    if (type == DType::fp32) {
      Lanes::store32(base + 4 * index, bits);
    } else {
      Lanes::store16(base + 2 * index, bits);
    }
    return widen(type, bits);
  }

  /// `store` for a value that was widened from `type`, and so needs no rounding.
  static TIERFLOW_INLINE void store_exact(DType type, std::byte* base, std::size_t index, Float x) {
    if (type == DType::bf16) {
      store_high16(base + 2 * index, canonical(x));
    } else {
      store(type, base, index, x);
    }
  }

  /// Flushes denormals to zero: a decaying moment would stay among them for ever, and some
  /// processors compute on them a hundred times slower.
  static TIERFLOW_INLINE void store_moment(std::byte* base, std::size_t index, Float x) {
    Bits bits = canonical(x);
    if constexpr (HasShortcuts<Lanes>) {
      bits = Lanes::flush_denormal(bits);
    } else {
      bits = Lanes::if_less(magnitude(x), Bits(kSmallestNormalBits), Bits(0U), bits);
    }
    Lanes::store32(base + 4 * index, bits);
  }

  static TIERFLOW_INLINE Float load_master(DType type, const std::byte* weight,
                                           const std::byte* remainder, std::size_t index) {
    if (type != DType::bf16) {
      return load(DType::fp32, type == DType::fp32 ? weight : remainder, index);
    }
    const Bits high = load_high16(weight + 2 * index);
    const Bits joined = high + load_signed16(remainder + 2 * index);
    // A negative remainder that was saved with another weight would borrow from a zero, giving NaN.
    return Lanes::as_float(Lanes::if_less(joined ^ high, Bits(0U), high, joined));
  }

  static TIERFLOW_INLINE void store_master(DType type, std::byte* weight, std::byte* remainder,
                                           std::size_t index, Float x) {
    if (type == DType::bf16) {
      // Ties go away from zero: 16 bits of remainder could not undo ties to even.
      const Bits bits = canonical(x);
      store_high16(weight + 2 * index, bits + Bits(0x8000U));
      store_low16(remainder + 2 * index, bits);
      return;
    }
    store(type, weight, index, x);
    if (type == DType::fp16) store(DType::fp32, remainder, index, x);
  }

 private:
  static constexpr std::uint32_t kFp16Rebias = (127U - 15U) << 23;
  static constexpr std::uint32_t kFp16SmallestNormal = (127U - 14U) << 23;
  static constexpr std::uint32_t kFp16Overflow = (127U + 16U) << 23;

  static TIERFLOW_INLINE Bits canonical(Float x) {
    if constexpr (HasShortcuts<Lanes>) {
      return Lanes::canonical(x);
    } else {
      return Lanes::if_less(Bits(kInfinityBits), magnitude(x), Bits(kNanBits), Lanes::as_bits(x));
    }
  }

  static TIERFLOW_INLINE Bits load_high16(const std::byte* from) {
    if constexpr (HasShortcuts<Lanes>) {
      return Lanes::load_high16(from);
    } else {
      return Lanes::load16(from) << 16;
    }
  }

  static TIERFLOW_INLINE Bits load_signed16(const std::byte* from) {
    if constexpr (HasShortcuts<Lanes>) {
      return Lanes::load_signed16(from);
    } else {
      return (Lanes::load16(from) ^ Bits(0x8000U)) - Bits(0x8000U);
    }
  }

  static TIERFLOW_INLINE void store_high16(std::byte* to, Bits x) {
    if constexpr (HasShortcuts<Lanes>) {
      Lanes::store_high16(to, x);
    } else {
      Lanes::store16(to, x >> 16);
    }
  }

  static TIERFLOW_INLINE void store_low16(std::byte* to, Bits x) {
    if constexpr (HasShortcuts<Lanes>) {
      Lanes::store_low16(to, x);
    } else {
      Lanes::store16(to, x & Bits(0xffffU));
    }
  }

  static TIERFLOW_INLINE Bits to_fp16(Float x) {
    const Bits size = magnitude(x);
    const Bits normal = (size - Bits(kFp16Rebias - 0xfffU) + ((size >> 13) & Bits(1U))) >> 13;
    // The last place of 0.5 is the spacing of fp16 denormals, so this addition does the rounding.
    const Float half(0.5F);
    const Bits denormal = Lanes::as_bits(Lanes::as_float(size) + half) - Lanes::as_bits(half);
    Bits result = Lanes::if_less(size, Bits(kFp16SmallestNormal), denormal, normal);
    result = Lanes::if_less(size, Bits(kFp16Overflow), result, Bits(0x7c00U));
    result = result | ((Lanes::as_bits(x) >> 16) & Bits(0x8000U));
    return Lanes::if_less(Bits(kInfinityBits), size, Bits(0x7e00U), result);
  }

  static TIERFLOW_INLINE Float from_fp16(Bits bits) {
    const Bits size = ((bits & Bits(0x7fffU)) << 13) + Bits(kFp16Rebias);
    // Gives a denormal the leading one that it lacks, then subtracts it again, exactly.
    const Bits denormal = Lanes::as_bits(Lanes::as_float(size + Bits(1U << 23)) -
                                         Lanes::as_float(Bits(kFp16SmallestNormal)));
    Bits result = Lanes::if_less(size, Bits(kFp16SmallestNormal), denormal, size);
    result = Lanes::if_less(size, Bits(kFp16Overflow), result, size | Bits(kInfinityBits));
    return Lanes::as_float(result | ((bits & Bits(0x8000U)) << 16));
  }
};

}  // namespace tierflow::cpu_adam
