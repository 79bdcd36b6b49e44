#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "checkpoint/format.h"
#include "store/store.h"

namespace tierflow {

/// What one tensor of a save is made from: bytes, one home, or a weight and its remainder.
struct Origin {
  format::Tensor tensor;
  std::vector<std::byte> bytes;
  const Record* record = nullptr;
  std::vector<const Home*> homes;  ///< None, with a record, for zeros.
  std::vector<Hazards> hazards;
  const Edits* edits = nullptr;  ///< With a weight and its remainder.
  bool ends_record = false;      ///< No later tensor is made from the record.
};

using FilePlan = std::vector<Origin>;

// The steps of `take_snapshot`.
Origin from_bytes(NamedBytes named);
void add_record(const Record& record, const NamedRecord& named, std::vector<Origin>& origins);
void check_keys(std::span<const Origin> origins);
/// Any two tensors keep the order that they would have alone.
std::vector<FilePlan> cut_into_files(std::vector<Origin> origins);

/// Fixes what a save writes, in files and an order that do not depend on placement. Belongs to the
/// current caller. Throws `UsageError`.
std::vector<FilePlan> take_snapshot(const Monitor::Lock& lock, Store& store,
                                    std::span<const NamedRecord> records,
                                    std::vector<NamedBytes> others);

}  // namespace tierflow
