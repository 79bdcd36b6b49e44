#include "checkpoint/snapshot.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

constexpr std::uint64_t kFileBytes = 4 * kGiB;
/// Those of small records, which live on the device, where a step has to wait for them.
constexpr std::uint64_t kSmallBytes = 64 * kKiB;

}  // namespace

Origin from_bytes(NamedBytes named) {
  const std::uint64_t size_bytes = format::size_bytes(named.info);
  if (size_bytes != named.bytes.size()) {
    throw UsageError(concat(named.key, " has ", named.bytes.size(),
                            " bytes, and its shape and type ", "need ", size_bytes));
  }
  return {{std::move(named.key), std::move(named.info), 0, size_bytes}, std::move(named.bytes)};
}

void add_record(const Record& record, const NamedRecord& named, std::vector<Origin>& origins) {
  const auto add = [&](std::string key, DType type, std::initializer_list<Field> fields) {
    const TensorInfo info{record.packed ? named.packed_dtype : std::string(format::name_of(type)),
                          named.shape};
    const std::size_t each = record.packed ? 1 : element_bytes(type);
    Origin origin{{std::move(key), info, 0, format::size_bytes(info)}, {}, &record};
    if (origin.tensor.size_bytes != record.demand.elements * each) {
      throw UsageError(concat("the shape of ", named.key, " does not match its ",
                              record.demand.elements, " elements"));
    }
    for (const Field field : fields) {
      if (record.homes[field].blank) continue;
      origin.homes.push_back(&record.homes[field]);
      origin.hazards.push_back(record.homes[field].hazards);
    }
    origins.push_back(std::move(origin));
  };

  const bool has_master = named.with_master && !record.homes[Field::remainder].blank &&
                          !record.homes[Field::weight].blank && !record.awaited_checksum;
  if (named.with_weight && !record.state_only) {
    if (!has_master) {
      add(named.key, record.dtype, {Field::weight});
    } else if (record.dtype == DType::bf16 || record.edits) {
      add(named.key, DType::fp32, {Field::weight, Field::remainder});
      origins.back().edits = record.edits.get();
    } else {
      add(named.key, DType::fp32, {Field::remainder});
    }
  }
  if (!named.with_state) return;
  for (const Field moment : {Field::moment1, Field::moment2}) {
    if (!record.homes[moment].blank) add(format::key_of(named.key, moment), DType::fp32, {moment});
  }
  if (record.step_count == 0) return;
  const auto count = std::as_bytes(std::span(&record.step_count, 1));
  origins.push_back(
      from_bytes({format::step_key_of(named.key), {"I64"}, {count.begin(), count.end()}}));
}

/// The first file takes the small tensors and those that would misalign the next, the widest type
/// first. The others take the rest in the caller's order.
std::vector<FilePlan> cut_into_files(std::vector<Origin> origins) {
  std::vector<FilePlan> files(1);
  std::uint64_t room = 0;
  for (Origin& origin : origins) {
    const std::uint64_t size_bytes = origin.tensor.size_bytes;
    if (size_bytes <= kSmallBytes || size_bytes % sizeof(std::uint64_t) != 0) {
      files.front().push_back(std::move(origin));
      continue;
    }
    if (size_bytes > room) {
      files.emplace_back();
      room = kFileBytes;
    }
    room = spare(room, size_bytes);
    files.back().push_back(std::move(origin));
  }
  std::ranges::stable_sort(files.front(), std::greater(), [](const Origin& origin) {
    return format::element_bytes(origin.tensor.info);
  });
  return files;
}

void check_keys(std::span<const Origin> origins) {
  std::set<std::string_view> keys;
  for (const Origin& origin : origins) {
    if (!keys.insert(origin.tensor.key).second) {
      throw UsageError(concat("a checkpoint cannot hold ", origin.tensor.key, " twice"));
    }
  }
}

std::vector<FilePlan> take_snapshot(const Monitor::Lock& /*lock*/, Store& store,
                                    std::span<const NamedRecord> records,
                                    std::vector<NamedBytes> others) {
  std::vector<Origin> origins;
  for (const NamedRecord& named : records) add_record(store.at(named.record), named, origins);
  for (NamedBytes& named : others) origins.push_back(from_bytes(std::move(named)));
  check_keys(origins);
  std::vector<FilePlan> files = cut_into_files(std::move(origins));

  std::map<const Record*, Origin*> last_of;
  for (FilePlan& file : files) {
    for (Origin& origin : file) {
      if (origin.record != nullptr) last_of[origin.record] = &origin;
    }
  }
  for (const auto& [record, origin] : last_of) origin->ends_record = true;
  return files;
}

}  // namespace tierflow
