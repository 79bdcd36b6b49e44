#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "store/store.h"

namespace tierflow {

/// Reads and writes fields as their values, outside the update: blanks, the gradient's scale and
/// the tie between a weight and its remainder. Calls block. They belong to the current caller, who
/// has waited for the record's update, checked the range, and reserved what is to be written.
class Fields {
 public:
  Fields(Context& context, HomeIo& io, std::uint64_t host_budget_bytes)
      : context_(context), io_(io), host_budget_bytes_(host_budget_bytes) {}

  void read(Record& record, Field field, std::size_t first, std::span<std::byte> values);
  void write(Record& record, Field field, std::size_t first, std::span<const std::byte> values);
  void read_master(Record& record, std::size_t first, std::span<float> values);
  void write_master(Record& record, std::size_t first, std::span<const float> values);
  static void clear(Record& record, Field field);
  void scale_gradient(Record& record, double factor);

  /// Makes the bytes in the home equal to the values.
  void realize(Record& record, Field field);

  [[nodiscard]] std::uint64_t remainder_checksum(Record& record);
  void restore_remainder(Record& record, std::span<const std::byte> values, std::uint64_t checksum);
  /// Ends the wait for a restored remainder's weight.
  void drop_unmatched_remainder(Record& record);
  /// Ends the wait for an edited weight's old values. No save may be reading the record.
  void apply_edits(Record& record);

 private:
  /// Takes a part of a range in fp32, and the part's offset in bytes.
  using PartVisit = std::function<void(std::span<std::byte>, std::size_t)>;

  /// Shows a range of a narrowed moment to `visit`, which `writes` all of it or only reads.
  void for_moment_blocks(Record& record, Field field, std::size_t first, std::size_t size_bytes,
                         bool writes, const PartVisit& visit);
  void write_weight(Record& record, std::size_t first, std::span<const std::byte> values);
  [[nodiscard]] std::uint64_t weight_checksum(Record& record);

  Context& context_;
  HomeIo& io_;
  std::uint64_t host_budget_bytes_;
};

}  // namespace tierflow
