#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <thread>

#include "base/monitor.h"

namespace tierflow {

/// A thread that works under the monitor, and the transfers that its owner has in flight. Declare
/// it last, so that both end before the state that they use.
class Background {
 public:
  using Lock = Monitor::Lock;
  /// Does a little work, or returns false if there is none. May unlock meanwhile, unless it then
  /// returns false.
  using Turn = std::function<bool(Lock&)>;

  /// `signal` is what the thread sleeps on. Null means one of its own.
  explicit Background(Monitor& monitor, std::condition_variable* signal = nullptr)
      : monitor_(monitor), signal_(signal != nullptr ? *signal : own_signal_) {}
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background() { stop(); }

  /// Does nothing if the thread runs already. It ends at the first error, its own included.
  void start(Turn turn) {
    if (thread_.joinable()) return;
    thread_ = std::thread([this, turn = std::move(turn)] {
      Lock lock = monitor_.lock();
      try {
        while (!stopping_ && !monitor_.failed(lock)) {
          if (!turn(lock)) signal_.wait(lock);
        }
      } catch (...) {
        if (!lock.owns_lock()) lock.lock();
        monitor_.fail(lock, std::current_exception());
      }
    });
  }

  /// Blocks until the thread and the transfers have ended.
  void stop() {
    Lock lock = monitor_.lock();
    stopping_ = true;
    wake(lock);
    lock.unlock();
    if (thread_.joinable()) thread_.join();
    lock.lock();
    signal_.wait(lock, [&] { return transfers_ == 0; });
  }

  void wake(const Lock& /*held*/) { signal_.notify_all(); }

  /// Calls `submit` with a transfer's callback, which runs `then` under the monitor.
  template <typename Submit, typename Then>
  void transfer(const Lock& /*held*/, const Submit& submit, Then then) {
    submit([this, then = std::move(then)](const std::exception_ptr& error) {
      const Lock lock = monitor_.lock();
      if (error) monitor_.fail(lock, error);
      then(lock);
      --transfers_;
      wake(lock);
    });
    ++transfers_;
  }

 private:
  Monitor& monitor_;
  std::condition_variable own_signal_;
  std::condition_variable& signal_;
  bool stopping_ = false;
  int transfers_ = 0;
  std::thread thread_;
};

}  // namespace tierflow
