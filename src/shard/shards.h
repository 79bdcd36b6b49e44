#pragma once

#include <memory>
#include <utility>

#include "shard/meetings.h"

namespace tierflow {

/// One rank's end of a sharded runtime, whose bytes a `Core` holds. `ShardedRuntime` says which
/// ranks make each call. The parts belong to the current caller.
struct Shards final : Backend {
  Shards(std::shared_ptr<Core> started, Channel opened, const Sharding& agreed);
  ~Shards() override;

  Core& local() override { return *core; }
  Record& at(RecordId id) override { return tensors.at(id); }
  std::size_t window_bytes() override { return gatherer.window_bytes(); }
  bool streams(const Record& /*record*/) override { return true; }
  void release(std::span<const PieceId> pieces, std::span<const std::span<const std::byte>> weights,
               Stream stream) noexcept override;
  std::vector<RecordId> add(std::span<const TensorSpec> specs) override;
  void remove(std::span<const RecordId> records) override;
  void expect(std::span<const TensorSpec> specs, std::span<const Field> wanted) override;
  void reserve(std::span<const Reservation> reservations) override;
  void retype_moments(std::span<const NewMomentType> changes) override;
  Grant acquire(std::span<const Slice> slices, Stream stream) override;
  void accumulate(Record& record, DType dtype, std::span<const std::byte> bytes,
                  Stream stream) override;
  TurnPlan plan_turns(Turns turns) override;
  void begin_turn(std::size_t index, bool more_follow) override;
  GradientInfo gradient_info(Record& record) override;
  void scale_gradient(Record& record, double factor) override;
  void update(std::span<const Group> groups, Stream stream, bool ends_step) override;
  bool wait(std::span<Record* const> records, Runtime::Timeout timeout) override;
  bool synchronize(Runtime::Timeout timeout) override;
  void clear(Record& record, Field field) override;
  void read(Record& record, Field field, std::size_t first, std::span<std::byte> bytes) override;
  void write(Record& record, Field field, std::size_t first,
             std::span<const std::byte> bytes) override;
  void read_master(Record& record, std::size_t first, std::span<float> masters) override;
  void write_master(Record& record, std::size_t first, std::span<const float> masters) override;
  std::uint64_t remainder_checksum(Record& record) override;
  void restore_remainder(Record& record, std::span<const std::byte> bytes,
                         std::uint64_t checksum) override;
  Saving save(const std::filesystem::path& folder, std::span<const NamedRecord> records,
              std::vector<NamedBytes> others) override;
  void load(const CheckpointFiles& checkpoint, std::span<const NamedRecord> records,
            const std::function<bool()>& cancelled) override;

  /// All ranks call. Makes room for `wholes` on all of them, or throws on all.
  void reserve(const std::vector<Demand>& wholes) {
    // One rank may have the room already, for a gradient that it never sent.
    channel.agree([&] {
      if (wholes != tensors.demands()) tensors.make_room(wholes);
    });
    tensors.settle(wholes);
  }

  /// Brings all ranks' gradients to their owners, unless they are there.
  void reduce() {
    if (!std::exchange(unreduced, false)) return;
    channel.attempt([&] {
      reducer.send_sums();
      reducer.send_backlog();
    });
    meetings.meet(Point::backward);
    reducer.share_summaries();
  }

  const std::shared_ptr<Core> core;
  Channel channel;
  const Sharding sharding;
  Wire wire;
  Tensors tensors;
  Gatherer gatherer;
  Reducer reducer;
  Values values;
  Meetings meetings;
  bool unreduced = false;  ///< Gradients may be on their way.
  bool deferring = false;  ///< Backward passes are not the step's last.

 private:
  void throw_if_ended() override;
  void give_up() override { channel.give_up(); }
};

/// What the whole tensors would need.
std::vector<Demand> demands_with(Shards& shards, std::span<const Reservation> reservations);

/// `ShardedRuntime::start`, with stand-ins for tests.
std::shared_ptr<ShardedRuntime> start_sharded(const Config& config, std::shared_ptr<Ranks> ranks,
                                              int stage, Parts parts);

}  // namespace tierflow
