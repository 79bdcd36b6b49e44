#pragma once

#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "store/home_io.h"
#include "store/record.h"

namespace tierflow {

/// The records, each in the place that a plan gives it. Changes need every other part to be idle.
class Store {
 public:
  explicit Store(Context& context) : context_(context), io_(context) {}

  [[nodiscard]] std::size_t size() const { return records_.size(); }
  /// Throws `UsageError` if there is no such record, or it was removed.
  [[nodiscard]] Record& at(RecordId id);
  [[nodiscard]] std::deque<Record>& records() { return records_; }
  [[nodiscard]] HomeIo& io() { return io_; }

  /// What the records need at present. Carries are for the plan to add.
  [[nodiscard]] std::vector<Demand> demands() const;

  /// Gives record `i` the fields of `demands[i]`, where `plan` puts them, and keeps the values of
  /// those that it had. Adds or drops records at the end to match. Memory is freed before any is
  /// taken. After a `CapacityError` nothing is lost, and the previous plan can be applied again.
  void apply(std::span<const Demand> demands, const Plan& plan);

  /// Gives a new record's weight the bytes at `place`, of which it reads what it has to hold.
  void start_from(Record& record, FilePlace place);
  /// Takes the swap space that `leave_file` needs, or throws `CapacityError`.
  void prepare_to_leave_file(Record& record);
  /// Lets the weight be written. Nothing may read it meanwhile. What is on disk goes to the swap
  /// file if it `keeps_values`.
  void leave_file(Record& record, bool keeps_values);

 private:
  /// Where one home is to be.
  struct Move {
    Home* home;
    std::size_t size_bytes;
    std::size_t memory_bytes;
    Block::Kind kind;
    bool in_file = false;  ///< It needs no swap space.
  };

  void leave_files(std::span<const Demand> demands);
  std::vector<Move> moves_for(std::span<const Demand> demands, const Plan& plan);
  void find_disk_space(std::span<const Move> moves);
  void shrink(const Move& move);
  void change_tiers(std::span<const Move> moves, std::uint64_t device_bytes);
  void change_tier(const Move& move);
  void grow(const Move& move);

  Context& context_;
  HomeIo io_;
  std::deque<Record> records_;
};

}  // namespace tierflow
