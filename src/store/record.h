#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "device/hazards.h"
#include "plan/plan.h"
#include "store/block.h"
#include "store/edits.h"

namespace tierflow {

constexpr std::size_t field_bytes(Field field, DType dtype, DType gradient_dtype,
                                  MomentType moment_type = MomentType::fp32) {
  if (field == Field::weight) return element_bytes(dtype);
  if (field == Field::gradient) return element_bytes(gradient_dtype);
  if (field == Field::carry)
    return gradient_dtype == DType::bf16 ? remainder_bytes(DType::bf16) : 0;
  return field == Field::remainder ? remainder_bytes(dtype) : moment_bytes(moment_type);
}

/// Where one field of one record lives.
struct Home {
  std::string_view tensor;
  Field field = Field::weight;
  std::size_t size_bytes = 0;
  Block memory;  ///< The leading bytes. The rest is on disk.
  /// The place on disk spans the whole field, so the split between RAM and disk can move.
  std::optional<std::uint64_t> disk_offset_bytes;
  /// Of a weight that equals a range of a model's file. Reads go there, and nothing may write.
  FilePlace origin{};
  /// The bytes mean nothing: the field is zero, or for a remainder, the master equals the weight.
  bool blank = true;
  Hazards hazards;         ///< Of `memory`. A weight's are under the monitor.
  int pending_writes = 0;  ///< Under the monitor: a gradient's, which have not reached the disk.

  [[nodiscard]] std::size_t memory_bytes() const { return memory.bytes().size(); }

  /// `first_byte` and `pages` are aligned to pages.
  [[nodiscard]] Disk::Transfer transfer(nvme::Direction direction, std::size_t first_byte,
                                        std::span<std::byte> pages) const {
    if (origin.file && direction == nvme::Direction::read) {
      return {direction, tensor, field, origin.offset_bytes + first_byte, pages, origin.file.get()};
    }
    return {direction, tensor, field, disk_offset_bytes.value() + first_byte, pages};
  }
};

struct GradientState {
  enum class Known : std::uint8_t { on_host, on_device, nowhere };

  double scale = 1;  ///< Not yet applied to the bytes, nor to the summary.
  Known summary_is = Known::on_host;
  cpu_adam::Summary summary;
  Block device_summary;
  Event accumulated;      ///< The last write to `device_summary`.
  std::size_t terms = 0;  ///< Added since it was cleared or written.
  bool applied = false;   ///< An update has used it since the last of them.
};

/// One tensor. Members belong to the current caller, unless they say otherwise.
struct Record {
  RecordId id = 0;
  DType dtype = DType::fp32;
  DType gradient_dtype = DType::fp32;
  MomentType moment_type = MomentType::fp32;
  bool state_only = false;
  bool packed = false;            ///< Its elements are bytes, and it has only a weight.
  std::size_t first_element = 0;  ///< Of a shard, in its tensor.
  Demand demand;
  Residence residence = Residence::host;
  PerField<Home> homes;
  Block mirror;  ///< The device's lasting copy of a weight whose home is the host.
  GradientState gradient;
  std::int64_t step_count = 0;
  bool removed = false;
  /// The checksum of a weight that has not arrived, whose remainder has.
  std::optional<std::uint64_t> awaited_checksum;
  std::unique_ptr<Edits> edits;  ///< Only with a remainder that is neither blank nor awaiting.

  int leases = 0;         ///< Under the monitor.
  bool changing = false;  ///< Under the monitor: the weight's home is not fit to be read.

  [[nodiscard]] bool has(Field field) const { return demand.element_bytes[field] != 0; }
  /// The size of a field's element, whether or not the field is reserved.
  [[nodiscard]] std::size_t bytes_each(Field field) const {
    if (state_only) return value_bytes(field);
    if (packed) return value_bytes(field);
    return field_bytes(field, dtype, gradient_dtype, moment_type);
  }
  /// The same, as callers and checkpoints see it.
  [[nodiscard]] std::size_t value_bytes(Field field) const {
    if (state_only && field != Field::moment1) return 0;
    if (packed) return field == Field::weight ? 1 : 0;
    return field_bytes(field, dtype, gradient_dtype);
  }
  [[nodiscard]] std::size_t weight_bytes_each() const { return packed ? 1 : element_bytes(dtype); }
  [[nodiscard]] bool is_narrowed(Field field) const {
    return bytes_each(field) != value_bytes(field);
  }
  void widen(Field moment, std::span<const std::byte> stored, std::span<std::byte> values) const {
    cpu_adam::widen_moment(moment_type, moment == Field::moment1 ? 0 : 1, stored, values);
  }
  void narrow(Field moment, std::span<const std::byte> values, std::span<std::byte> stored) const {
    cpu_adam::narrow_moment(moment_type, moment == Field::moment1 ? 0 : 1, values, stored);
  }
  [[nodiscard]] std::span<std::byte> memory(Field field) const {
    return homes[field].memory.bytes();
  }
};

}  // namespace tierflow
