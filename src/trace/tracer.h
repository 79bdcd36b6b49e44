#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/monitor.h"
#include "device/device.h"

namespace tierflow {

enum class Lane : std::uint8_t { compute, stall, upload, download, adam, disk_read, disk_write };

/// Writes a timeline in the JSON format that Perfetto opens. Any thread may call, and only `flush`
/// touches the file. Work that overlaps within a lane is shown from the end of that before it.
class Tracer {
 public:
  /// A span of the calling thread's, which is also an NVTX range. `tracer` may be null.
  class Scope {
   public:
    Scope(Tracer* tracer, Lane lane, std::string_view name);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Tracer* tracer_;
    Lane lane_;
    std::string name_;
    Clock::time_point start_;
  };

  /// A call in which the caller's stream does not compute. What follows is shown as `next`.
  class Interlude {
   public:
    Interlude(Tracer* tracer, Stream stream, std::string_view next);
    Interlude(const Interlude&) = delete;
    Interlude& operator=(const Interlude&) = delete;
    ~Interlude();

   private:
    Tracer* tracer_;
    Stream stream_;
    std::string_view next_;
    Scope range_;
  };

  /// Throws `ConfigError`. The device outlives it.
  Tracer(const std::filesystem::path& path, Device& device);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  void span(Lane lane, std::string_view name, Clock::time_point start, Clock::time_point end,
            std::uint64_t size_bytes = 0);
  /// For work on the device, whose times are known later.
  void span(Lane lane, std::string_view name, Stamp start, Stamp end, std::uint64_t size_bytes = 0);

  /// The compute that follows is that of a round's `index`th micro-batch.
  void turn(std::size_t index);

  /// Ends the compute of a device that is the host.
  void host_stalls() {
    if (!device_.discrete()) end_compute({});
  }

  /// Leaves a complete file with all that has finished. Returns why it has just stopped, if it has.
  std::optional<std::string> flush();

 private:
  struct Span {
    Lane lane;
    const std::string* name;  ///< As JSON.
    Stamp start;
    Stamp end;
    std::uint64_t size_bytes;
  };

  void end_compute(Stream stream);
  void start_compute(Stream stream, std::string_view name);
  void write(const Span& span, Clock::time_point start, Clock::time_point end);

  Device& device_;

  std::mutex mutex_;
  std::deque<Span> spans_;
  std::map<std::string, std::string, std::less<>> names_;
  std::optional<std::pair<std::string, Stamp>> computing_;
  std::size_t turn_ = 0;
  bool stopped_ = false;

  std::mutex flushing_;
  std::filesystem::path path_;
  std::ofstream file_;
  Clock::time_point origin_ = Clock::now();
  std::map<Lane, Clock::time_point> lane_ends_;
};

}  // namespace tierflow
