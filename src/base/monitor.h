#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "tierflow/types.h"

namespace tierflow {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// The one lock over all state that callers share with background threads, and the first error.
/// No thread waits for a disk or a device while it holds the lock.
class Monitor {
 public:
  using Lock = std::unique_lock<std::mutex>;
  using Deadline = Clock::time_point;
  static constexpr Deadline kNever = Deadline::max();

  [[nodiscard]] Lock lock() { return Lock(mutex_); }

  /// Keeps `error` if it is the first, and wakes every waiter.
  void fail(const Lock& /*held*/, std::exception_ptr error) {
    if (!error_) error_ = std::move(error);
    changed.notify_all();
  }

  [[nodiscard]] bool failed(const Lock& /*held*/) const { return error_ != nullptr; }

  void throw_if_failed(const Lock& /*held*/) const {
    if (error_) std::rethrow_exception(error_);
  }

  /// A caller's wait for background work. False at the deadline. Throws the first error.
  template <typename Condition>
  bool stall(Lock& lock, Awaited awaited, const Condition& done, Deadline deadline = kNever) {
    const auto over = [&] { return failed(lock) || done(); };
    if (!over()) {
      stall_in(awaited, [&] { changed.wait_until(lock, deadline, over); });
    }
    throw_if_failed(lock);
    return done();
  }

  /// Counts `wait` as a stall, with or without the lock.
  template <typename Wait>
  void stall_in(Awaited awaited, const Wait& wait) {
    const std::shared_ptr<void> watched = on_stall ? on_stall(awaited) : nullptr;
    const Clock::time_point start = Clock::now();
    wait();
    stall_seconds_[awaited] += seconds_since(start);
  }

  [[nodiscard]] double stall_seconds(Awaited awaited) const { return stall_seconds_[awaited]; }

  /// Set before any stall. Its result lives as long as the stall.
  std::function<std::shared_ptr<void>(Awaited)> on_stall;
  std::condition_variable changed;

 private:
  std::mutex mutex_;
  std::exception_ptr error_;
  PerAwaited<std::atomic<double>> stall_seconds_;
};

}  // namespace tierflow
