// The thread pool that runs the CPU kernels, and its scratch memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace mbuild {

// Memory that keeps its allocation between steps. Growing it discards the contents.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Returns at least `bytes`, aligned to a cache line.
  void* reserve(size_t bytes);

 private:
  void* data_ = nullptr;
  size_t capacity_ = 0;
};

// Runs parallel loops for one caller at a time, who works as thread 0.
// Workers spin between the loops of a step, which are microseconds apart, and sleep when idle.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(lanes_.size()); }

  // Calls body(task, thread) once for each task in [0, tasks). The body must not throw.
  // A thread walks a contiguous share in order, so it can prefetch for task + 1, then helps others.
  template <class Body>
  void parallel_for(int64_t tasks, const Body& body) {
    run(tasks, &body, [](const void* context, int64_t task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // Call these three outside a loop. An op that calls kernels keeps its own data in `op_scratch`,
  // since the memory of the other two is valid for one kernel call.
  void* op_scratch(size_t bytes);
  void* shared_scratch(size_t bytes);
  void reserve_thread_scratch(size_t bytes);

  void* thread_scratch(int thread);

  // Returns the most tasks that a loop has had since the last call.
  int64_t take_most_tasks();

 private:
  using Call = void (*)(const void* context, int64_t task, int thread);

  // One thread's share of the tasks, and its scratch memory.
  struct alignas(64) Lane {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
    Scratch scratch;
  };

  void run(int64_t tasks, const void* context, Call call);
  void take_turn();
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Lane> lanes_;
  std::vector<std::thread> workers_;
  Scratch op_, shared_;
  int64_t most_tasks_ = 0;
  const void* context_ = nullptr;
  Call call_ = nullptr;

  // The epoch is odd while a loop is open. The caller waits only for workers that entered the loop,
  // so a worker that the OS has descheduled delays nobody.
  alignas(64) std::atomic<uint32_t> epoch_{0};
  std::atomic<bool> stopping_{false};
  std::shared_ptr<std::atomic<bool>> resting_ = std::make_shared<std::atomic<bool>>();
  alignas(64) std::atomic<int> inside_{0};
};

}  // namespace mbuild
