#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "advise/scenario.h"
#include "profile/profile.h"

namespace tierflow::advise {

/// `docs/plan.md` has the meaning of each.
enum class Rate : std::uint8_t {
  matmul,
  efficiency,
  memory,
  adam,
  upload,
  download,
  disk_read,
  disk_write,
  disk_mixed,
  send,
};
inline constexpr std::array kRates{
    Rate::matmul,   Rate::efficiency, Rate::memory,     Rate::adam,       Rate::upload,
    Rate::download, Rate::disk_read,  Rate::disk_write, Rate::disk_mixed, Rate::send};
template <typename Value>
using PerRate = EnumArray<Rate, Value, kRates.size()>;

constexpr std::string_view name(Rate rate) {
  return PerRate<std::string_view>{{"matmul", "efficiency", "memory", "adam", "upload", "download",
                                    "disk_read", "disk_write", "disk_mixed", "send"}}[rate];
}

enum class Origin : std::uint8_t { assumed, measured, given };

constexpr std::string_view name(Origin origin) {
  return std::array{"assumed", "measured", "given"}[static_cast<std::size_t>(origin)];
}

struct Figure {
  double value = 0;
  Origin origin = Origin::assumed;
  bool is_of_host = false;  ///< The ranks of a host share it. Otherwise each has all of it.
};
using Rates = PerRate<Figure>;
using GivenRates = std::vector<std::pair<std::string, double>>;

/// Takes what is given, then what the profile has, and assumes the rest. Throws `ConfigError` for
/// an unknown name or a value out of range.
Rates choose_rates(const Scenario& scenario, DType dtype, const Profile& profile,
                   const GivenRates& given);

}  // namespace tierflow::advise
