#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "tierflow/optimizer.h"

namespace tierflow {

/// Names one tensor of a `Runtime`.
using RecordId = std::uint32_t;

/// Names one saved activation of a `Runtime`.
using StashId = std::uint64_t;

/// A compute stream of the caller's: a `cudaStream_t` cast to an integer. The `cpu` device ignores
/// it, and `sim` makes a stream for each value that it sees.
enum class Stream : std::uintptr_t {};

enum class Tier : std::uint8_t { device, host, disk };
inline constexpr std::array kTiers{Tier::device, Tier::host, Tier::disk};

/// `carry` is the remainder of a long sum of bf16 gradients. It is the runtime's own.
enum class Field : std::uint8_t { weight, gradient, remainder, moment1, moment2, carry };
inline constexpr std::array kFields{Field::weight,  Field::gradient, Field::remainder,
                                    Field::moment1, Field::moment2,  Field::carry};

/// `send` goes to other ranks.
enum class Route : std::uint8_t { upload, download, disk_read, disk_write, send };
inline constexpr std::array kRoutes{Route::upload, Route::download, Route::disk_read,
                                    Route::disk_write, Route::send};

/// What a caller has stalled for.
enum class Awaited : std::uint8_t { update, weights, gradients, activations, save, ranks };
inline constexpr std::array kAwaited{Awaited::update,      Awaited::weights, Awaited::gradients,
                                     Awaited::activations, Awaited::save,    Awaited::ranks};

/// What the caller itself holds on the device, for `Runtime::review`.
struct DeviceUse {
  enum class Moment : std::uint8_t {
    training,   ///< A forward pass is about to start, and a backward pass will follow.
    inference,  ///< The same, but none will.
    within,     ///< Any other time.
    step,       ///< The last backward pass of a step has ended.
  };

  Moment moment = Moment::within;
  std::uint64_t batch_size = 0;  ///< Of that pass, in any unit that its activations grow with.
  std::uint64_t held_bytes = 0;  ///< By the caller's allocator, its cache included.
  std::uint64_t peak_bytes = 0;  ///< The most that was in use, since any earlier time.
  std::uint64_t refusals = 0;    ///< How often the allocator has run out so far.
};

/// An array indexed by one of the enums above.
template <typename Key, typename Value, std::size_t Size>
struct EnumArray {
  std::array<Value, Size> values{};

  constexpr Value& operator[](Key key) { return values[static_cast<std::size_t>(key)]; }
  constexpr const Value& operator[](Key key) const { return values[static_cast<std::size_t>(key)]; }
  bool operator==(const EnumArray&) const = default;
};

template <typename Value>
using PerTier = EnumArray<Tier, Value, kTiers.size()>;
template <typename Value>
using PerField = EnumArray<Field, Value, kFields.size()>;
template <typename Value>
using PerRoute = EnumArray<Route, Value, kRoutes.size()>;
template <typename Value>
using PerAwaited = EnumArray<Awaited, Value, kAwaited.size()>;

constexpr std::string_view name(Tier tier) {
  return PerTier<std::string_view>{{"device", "host", "disk"}}[tier];
}
constexpr std::string_view name(Field field) {
  return PerField<std::string_view>{
      {"weight", "gradient", "remainder", "moment1", "moment2", "carry"}}[field];
}
constexpr std::string_view name(Route route) {
  return PerRoute<std::string_view>{
      {"upload", "download", "disk_read", "disk_write", "send"}}[route];
}
constexpr std::string_view name(Awaited awaited) {
  return PerAwaited<std::string_view>{
      {"update", "weights", "gradients", "activations", "save", "ranks"}}[awaited];
}

}  // namespace tierflow
