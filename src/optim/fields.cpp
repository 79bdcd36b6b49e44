#include "optim/fields.h"

#include <algorithm>
#include <cmath>

#include "base/checksum.h"
#include "base/rounding.h"

namespace tierflow {
namespace {

/// The gradient's bytes have become its whole value.
void start_sum(Record& record, GradientState::Known summary_is) {
  record.gradient.scale = 1;
  record.gradient.summary_is = summary_is;
  record.gradient.terms = 0;
  record.homes[Field::carry].blank = true;
}

}  // namespace

void Fields::read(Record& record, Field field, std::size_t first, std::span<std::byte> values) {
  const Home& home = record.homes[field];
  if (!home.blank && record.is_narrowed(field)) {
    for_moment_blocks(record, field, first, values.size(), false, [&](auto part, std::size_t at) {
      std::ranges::copy(part, values.subspan(at).begin());
    });
  } else if (!home.blank) {
    const std::size_t each = record.demand.element_bytes[field];
    io_.load(home, first * each, values);
    if (field == Field::remainder && record.edits) {
      io_.for_chunks(first, values.size() / each, [&](std::size_t from, std::size_t count) {
        const std::span<std::byte> weight = io_.spare(1).first(count * 2);
        io_.load(record.homes[Field::weight], from * 2, weight);
        record.edits->reset_marked(from, weight,
                                   values.subspan((from - first) * each, count * each));
      });
    }
    if (field == Field::gradient && record.gradient.scale != 1) {
      const DType type = record.gradient_dtype;
      static_cast<void>(context_.workers.accumulate(
          {type, type, values, {}, true, static_cast<float>(record.gradient.scale)}));
    }
  } else if (field == Field::remainder && record.dtype == DType::fp16) {
    realize(record, Field::weight);
    io_.for_chunks(0, values.size() / sizeof(float), [&](std::size_t done, std::size_t count) {
      const std::span<std::byte> weight = io_.spare(1).first(count * 2);
      io_.load(record.homes[Field::weight], (first + done) * 2, weight);
      cpu_adam::reset_remainder(DType::fp16, weight,
                                values.subspan(done * sizeof(float), count * sizeof(float)));
    });
  } else {
    std::ranges::fill(values, std::byte{});
  }
}

void Fields::write(Record& record, Field field, std::size_t first,
                   std::span<const std::byte> values) {
  if (values.empty()) return;
  if (field == Field::weight) return write_weight(record, first, values);
  Home& home = record.homes[field];
  if (values.size() < record.demand.elements * record.value_bytes(field)) realize(record, field);
  if (field == Field::remainder) record.edits.reset();
  if (record.is_narrowed(field)) {
    for_moment_blocks(record, field, first, values.size(), true, [&](auto part, std::size_t at) {
      std::ranges::copy(values.subspan(at, part.size()), part.begin());
    });
  } else {
    io_.store(home, first * record.demand.element_bytes[field], values);
  }
  home.blank = false;
  if (field == Field::gradient) start_sum(record, GradientState::Known::nowhere);
}

void Fields::for_moment_blocks(Record& record, Field field, std::size_t first,
                               std::size_t size_bytes, bool writes, const PartVisit& visit) {
  const Home& home = record.homes[field];
  const std::size_t each = record.bytes_each(field);
  const std::size_t end = first + size_bytes / sizeof(float);
  const std::size_t start = round_down(first, kMomentBlockElements);
  const std::size_t stop = std::min(round_up(end, kMomentBlockElements), record.demand.elements);
  io_.for_chunks(start, stop - start, [&](std::size_t from, std::size_t count) {
    const std::span<std::byte> stored = io_.spare(1).first(count * each);
    const std::span<std::byte> wide = io_.spare(0).first(count * sizeof(float));
    const std::size_t low = std::max(from, first);
    const std::size_t high = std::min(from + count, end);
    if (!writes || high - low < count) {
      io_.load(home, from * each, stored);
      record.widen(field, stored, wide);
    }
    visit(wide.subspan((low - from) * sizeof(float), (high - low) * sizeof(float)),
          (low - first) * sizeof(float));
    if (!writes) return;
    record.narrow(field, wide, stored);
    io_.store(home, from * each, stored);
  });
}

void Fields::write_weight(Record& record, std::size_t first, std::span<const std::byte> values) {
  Home& weight = record.homes[Field::weight];
  const Home& remainder = record.homes[Field::remainder];
  const std::size_t each = record.weight_bytes_each();
  const bool keeps_remainder = !remainder.blank && !record.awaited_checksum;
  if (keeps_remainder || values.size() < weight.size_bytes) realize(record, Field::weight);
  if (!keeps_remainder) {
    io_.store(weight, first * each, values);
    weight.blank = false;
    if (record.awaited_checksum && record.awaited_checksum == weight_checksum(record)) {
      record.awaited_checksum.reset();
    }
    return;
  }
  // Cut between blocks, so that the marks do not depend on the size of a chunk.
  const std::size_t lead = first % cpu_adam::kBlockElements;
  io_.for_chunks(
      first - lead, lead + values.size() / each, [&](std::size_t start, std::size_t size) {
        const std::size_t from = std::max(start, first);
        const std::span<std::byte> old = io_.spare(0).first((start + size - from) * each);
        const std::span<const std::byte> part = values.subspan((from - first) * each, old.size());
        io_.load(weight, from * each, old);
        if (std::ranges::equal(old, part)) return;
        if (!record.edits) {
          record.edits = std::make_unique<Edits>(context_, record, host_budget_bytes_);
        }
        record.edits->note(from, old, part);
        io_.store(weight, from * each, part);
      });
  if (record.edits && record.edits->undone(0, record.demand.elements)) record.edits.reset();
}

void Fields::read_master(Record& record, std::size_t first, std::span<float> values) {
  const Home& remainder = record.homes[Field::remainder];
  const std::size_t rest_each = remainder_bytes(record.dtype);
  io_.for_chunks(first, values.size(), [&](std::size_t from, std::size_t count) {
    const std::span<std::byte> weight = io_.spare(1).first(count * element_bytes(record.dtype));
    const std::span<std::byte> rest = io_.spare(0).first(count * rest_each);
    read(record, Field::weight, from, weight);
    if (remainder.blank || record.awaited_checksum) {
      cpu_adam::reset_remainder(record.dtype, weight, rest);
    } else {
      io_.load(remainder, from * rest_each, rest);
      if (record.edits) record.edits->reset_marked(from, weight, rest);
    }
    cpu_adam::join_master(record.dtype, weight, rest,
                          std::as_writable_bytes(values.subspan(from - first, count)));
  });
}

void Fields::write_master(Record& record, std::size_t first, std::span<const float> values) {
  const std::size_t each = element_bytes(record.dtype);
  const std::size_t rest_each = remainder_bytes(record.dtype);
  if (values.size() < record.demand.elements) {
    realize(record, Field::weight);
    drop_unmatched_remainder(record);
    if (rest_each > 0) realize(record, Field::remainder);
  }
  io_.for_chunks(first, values.size(), [&](std::size_t from, std::size_t count) {
    const std::span<std::byte> weight = io_.spare(0).first(count * each);
    const std::span<std::byte> rest = io_.spare(1).first(count * rest_each);
    cpu_adam::split_master(record.dtype, std::as_bytes(values.subspan(from - first, count)), weight,
                           rest);
    io_.store(record.homes[Field::weight], from * each, weight);
    io_.store(record.homes[Field::remainder], from * rest_each, rest);
  });
  record.homes[Field::weight].blank = false;
  record.homes[Field::remainder].blank = rest_each == 0;
  record.awaited_checksum.reset();
  record.edits.reset();
}

void Fields::clear(Record& record, Field field) {
  record.homes[field].blank = true;
  if (field == Field::remainder) {
    record.awaited_checksum.reset();
    record.edits.reset();
  }
  if (field == Field::gradient) {
    start_sum(record, GradientState::Known::on_host);
    record.gradient.summary = {};
  }
}

void Fields::scale_gradient(Record& record, double factor) {
  if (record.homes[Field::gradient].blank) {
    if (std::isfinite(factor)) return;
    realize(record, Field::gradient);
  }
  record.gradient.scale *= factor;
}

void Fields::realize(Record& record, Field field) {
  if (field == Field::remainder) apply_edits(record);
  Home& home = record.homes[field];
  const bool scaled = field == Field::gradient && record.gradient.scale != 1;
  if (!home.blank && !scaled) return;
  const std::size_t each = record.demand.element_bytes[field];
  io_.for_chunks(0, record.demand.elements, [&](std::size_t first, std::size_t count) {
    const std::span<std::byte> values = io_.spare(0).first(count * each);
    read(record, field, first, values);
    io_.store(home, first * each, values);
  });
  home.blank = false;
  if (scaled) start_sum(record, GradientState::Known::nowhere);
}

std::uint64_t Fields::remainder_checksum(Record& record) {
  return record.awaited_checksum ? *record.awaited_checksum : weight_checksum(record);
}

void Fields::restore_remainder(Record& record, std::span<const std::byte> values,
                               std::uint64_t checksum) {
  write(record, Field::remainder, 0, values);
  record.awaited_checksum.reset();
  if (weight_checksum(record) != checksum) record.awaited_checksum = checksum;
}

void Fields::drop_unmatched_remainder(Record& record) {
  if (!record.awaited_checksum) return;
  clear(record, Field::remainder);
  context_.ledger.note_once(
      "loaded optimizer state was saved with other weights than the model has, so the fp32 "
      "masters start from the model's weights");
}

void Fields::apply_edits(Record& record) {
  if (!record.edits) return;
  const Home& remainder = record.homes[Field::remainder];
  const std::size_t each = remainder_bytes(record.dtype);
  io_.for_chunks(0, record.demand.elements, [&](std::size_t first, std::size_t count) {
    if (record.edits->undone(first, count)) return;
    const std::span<std::byte> values = io_.spare(0).first(count * each);
    read(record, Field::remainder, first, values);
    io_.store(remainder, first * each, values);
  });
  record.edits.reset();
}

std::uint64_t Fields::weight_checksum(Record& record) {
  realize(record, Field::weight);
  const std::size_t each = element_bytes(record.dtype);
  Checksum checksum;
  io_.for_chunks(0, record.demand.elements, [&](std::size_t first, std::size_t count) {
    const std::span<std::byte> weight = io_.spare(0).first(count * each);
    io_.load(record.homes[Field::weight], first * each, weight);
    checksum.add(weight);
  });
  return checksum.value();
}

}  // namespace tierflow
