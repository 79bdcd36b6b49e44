#pragma once

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "store/weight_cache.h"
#include "tierflow/runtime.h"

namespace tierflow {

class Core;

struct NewMomentType {
  RecordId record;
  MomentType type;
};

/// What stands behind a `Runtime`: `Core` on one rank, and `Shards` on several. `Runtime` takes the
/// turn, checks the arguments, and calls the method of the same name, which it also documents.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Runs `body` in its turn. An error that may leave state half updated ends the runtime.
  template <typename Body>
  auto call(const Body& body) {
    const Turn turn(*this);
    try {
      throw_if_ended();
      return body();
    } catch (const UsageError&) {
      throw;
    } catch (const CapacityError&) {
      throw;
    } catch (const CheckpointError&) {
      throw;
    } catch (...) {
      give_up();
      throw;
    }
  }

  /// Makes its thread the current caller.
  class Turn {
   public:
    explicit Turn(Backend& backend);
    ~Turn() { backend_.caller_ = std::thread::id(); }

   private:
    Backend& backend_;
    std::unique_lock<std::mutex> lock_;
  };

  // Any thread may call these three, in no turn.
  /// Whether this process is a fork of the one that made it.
  [[nodiscard]] bool forked() const { return getpid() != process_; }
  /// What holds this rank's bytes.
  [[nodiscard]] virtual Core& local() = 0;
  virtual void release(std::span<const PieceId> pieces,
                       std::span<const std::span<const std::byte>> weights,
                       Stream stream) noexcept = 0;

  /// Throws `UsageError` if there is no such record, or it was removed.
  [[nodiscard]] virtual Record& at(RecordId id) = 0;
  virtual std::vector<RecordId> add(std::span<const TensorSpec> specs) = 0;
  virtual void remove(std::span<const RecordId> records) = 0;
  virtual void expect(std::span<const TensorSpec> specs, std::span<const Field> fields) = 0;
  virtual void reserve(std::span<const Reservation> reservations) = 0;
  /// Takes only records whose type changes, each with one that suits it.
  virtual void retype_moments(std::span<const NewMomentType> changes) = 0;

  [[nodiscard]] virtual Grant acquire(std::span<const Slice> slices, Stream stream) = 0;
  [[nodiscard]] virtual std::size_t window_bytes() = 0;
  /// Whether a lease of the weight takes room in the window.
  [[nodiscard]] virtual bool streams(const Record& record) = 0;
  virtual void accumulate(Record& record, DType dtype, std::span<const std::byte> bytes,
                          Stream stream) = 0;
  [[nodiscard]] virtual TurnPlan plan_turns(Turns turns) = 0;
  virtual void begin_turn(std::size_t index, bool more_follow) = 0;
  [[nodiscard]] virtual GradientInfo gradient_info(Record& record) = 0;
  virtual void scale_gradient(Record& record, double factor) = 0;
  virtual void update(std::span<const Group> groups, Stream stream, bool ends_step) = 0;
  virtual bool wait(std::span<Record* const> records, Runtime::Timeout timeout) = 0;
  virtual bool synchronize(Runtime::Timeout timeout) = 0;

  virtual void clear(Record& record, Field field) = 0;
  virtual void read(Record& record, Field field, std::size_t first, std::span<std::byte> bytes) = 0;
  virtual void write(Record& record, Field field, std::size_t first,
                     std::span<const std::byte> bytes) = 0;
  virtual void read_master(Record& record, std::size_t first, std::span<float> masters) = 0;
  virtual void write_master(Record& record, std::size_t first, std::span<const float> masters) = 0;
  [[nodiscard]] virtual std::uint64_t remainder_checksum(Record& record) = 0;
  virtual void restore_remainder(Record& record, std::span<const std::byte> bytes,
                                 std::uint64_t checksum) = 0;

  virtual Saving save(const std::filesystem::path& folder, std::span<const NamedRecord> records,
                      std::vector<NamedBytes> others) = 0;
  virtual void load(const CheckpointFiles& checkpoint, std::span<const NamedRecord> records,
                    const std::function<bool()>& cancelled) = 0;

  Tracer* compute_tracer = nullptr;  ///< Set in the one whose calls draw the lane of compute.

 private:
  virtual void throw_if_ended() = 0;
  /// Ends the runtime with the error being handled. May throw another in its place.
  virtual void give_up() = 0;

  std::mutex calls_;
  std::atomic<std::thread::id> caller_;
  pid_t process_ = getpid();
};

}  // namespace tierflow
