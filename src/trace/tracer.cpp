#include "trace/tracer.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "base/rounding.h"
#include "base/text.h"
#include "tierflow/error.h"

namespace tierflow {
namespace {

constexpr std::array kLaneNames{"compute", "stall",     "upload",    "download",
                                "Adam",    "disk read", "disk write"};
/// Perfetto opens little more.
constexpr std::uint64_t kMostTraceBytes = 512 * kMiB;
/// For a caller that never steps.
constexpr std::size_t kMostUnwrittenSpans = 1'000'000;
constexpr std::string_view kEnd = "\n]\n";

Stamp known(Clock::time_point time) {
  return [time] { return std::optional(time); };
}

}  // namespace

Tracer::Scope::Scope(Tracer* tracer, Lane lane, std::string_view name)
    : tracer_(tracer), lane_(lane) {
  if (tracer_ == nullptr) return;
  name_ = name;
  tracer_->device_.push_range(concat(kLaneNames.at(static_cast<std::size_t>(lane)), ": ", name));
  start_ = Clock::now();
}

// NOLINTNEXTLINE(bugprone-exception-escape): bad UTF-8 is replaced, so `dump` does not throw.
Tracer::Scope::~Scope() {
  if (tracer_ == nullptr) return;
  tracer_->device_.pop_range();
  if (lane_ != Lane::compute) tracer_->span(lane_, name_, start_, Clock::now());
}

Tracer::Interlude::Interlude(Tracer* tracer, Stream stream, std::string_view next)
    : tracer_(tracer), stream_(stream), next_(next), range_(tracer, Lane::compute, next) {
  if (tracer_ != nullptr) tracer_->end_compute(stream);
}

Tracer::Interlude::~Interlude() {
  try {
    if (tracer_ != nullptr && !next_.empty()) tracer_->start_compute(stream_, next_);
  } catch (const DeviceError&) {
    // The next use of the device reports it.
  }
}

Tracer::Tracer(const std::filesystem::path& path, Device& device)
    : device_(device), path_(path), file_(path) {
  file_.imbue(std::locale::classic());
  file_ << std::fixed << std::setprecision(3) << "[\n"
        << R"({"ph":"M","pid":1,"name":"process_name","args":{"name":"tierflow on )"
        << device.name() << R"("}})";
  for (std::size_t lane = 0; lane < kLaneNames.size(); ++lane) {
    file_ << ",\n"
          << R"({"ph":"M","pid":1,"tid":)" << lane + 1
          << R"(,"name":"thread_name","args":{"name":")" << kLaneNames.at(lane) << R"("}})";
  }
  if (flush()) {
    throw ConfigError(
        concat("trace=", path, " cannot be written; name a file in a folder that exists"));
  }
  if (!device.discrete()) return;
  device.on_copy = [this](Route route, Stamp start, Stamp end, std::size_t size_bytes) {
    span(route == Route::upload ? Lane::upload : Lane::download, name(route), std::move(start),
         std::move(end), size_bytes);
  };
}

Tracer::~Tracer() {
  device_.on_copy = nullptr;
  flush();
}

void Tracer::span(Lane lane, std::string_view name, Clock::time_point start, Clock::time_point end,
                  std::uint64_t size_bytes) {
  span(lane, name, known(start), known(end), size_bytes);
}

void Tracer::span(Lane lane, std::string_view name, Stamp start, Stamp end,
                  std::uint64_t size_bytes) {
  const std::lock_guard lock(mutex_);
  if (stopped_ || spans_.size() >= kMostUnwrittenSpans) return;
  auto entry = names_.find(name);
  if (entry == names_.end()) {
    using Json = nlohmann::json;
    entry =
        names_.emplace(name, Json(name).dump(-1, ' ', true, Json::error_handler_t::replace)).first;
  }
  spans_.push_back({lane, &entry->second, std::move(start), std::move(end), size_bytes});
}

void Tracer::end_compute(Stream stream) {
  std::unique_lock lock(mutex_);
  auto computing = std::exchange(computing_, std::nullopt);
  lock.unlock();
  if (!computing) return;
  span(Lane::compute, computing->first, std::move(computing->second), device_.stamp(stream));
}

void Tracer::start_compute(Stream stream, std::string_view name) {
  Stamp start = device_.stamp(stream);
  const std::lock_guard lock(mutex_);
  computing_.emplace(turn_ == 0 ? std::string(name) : concat(name, " #", turn_ + 1),
                     std::move(start));
}

void Tracer::turn(std::size_t index) {
  const std::lock_guard lock(mutex_);
  turn_ = index;
}

std::optional<std::string> Tracer::flush() {
  const std::lock_guard turn(flushing_);
  std::unique_lock lock(mutex_);
  if (stopped_) return std::nullopt;
  std::deque<Span> spans = std::exchange(spans_, {});
  lock.unlock();

  std::deque<Span> unfinished;
  std::array<bool, kLaneNames.size()> waiting{};  // A lane stays in order.
  for (Span& span : spans) {
    bool& waits = waiting.at(static_cast<std::size_t>(span.lane));
    const std::optional<Clock::time_point> end = waits ? std::nullopt : span.end();
    waits = !end;
    end ? write(span, span.start().value_or(*end), *end) : unfinished.push_back(std::move(span));
  }
  const std::streamoff size_bytes = file_.tellp();
  (file_ << kEnd).flush().seekp(size_bytes);

  lock.lock();
  spans_.insert(spans_.begin(), unfinished.begin(), unfinished.end());
  stopped_ = !file_ || static_cast<std::uint64_t>(size_bytes) > kMostTraceBytes;
  if (!stopped_) return std::nullopt;
  return concat("the trace in ", path_.string(), " ends here, since ",
                file_ ? "it has reached " + format_size(kMostTraceBytes) : "a write to it failed");
}

void Tracer::write(const Span& span, Clock::time_point start, Clock::time_point end) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  Clock::time_point& lane_end = lane_ends_[span.lane];
  start = std::max({start, lane_end, origin_});
  lane_end = std::max(start, end);
  file_ << ",\n"
        << R"({"ph":"X","pid":1,"tid":)" << static_cast<int>(span.lane) + 1 << R"(,"name":)"
        << *span.name << R"(,"ts":)" << Microseconds(start - origin_).count() << R"(,"dur":)"
        << Microseconds(lane_end - start).count();
  if (span.size_bytes > 0) file_ << R"(,"args":{"bytes":)" << span.size_bytes << '}';
  file_ << '}';
}

}  // namespace tierflow
