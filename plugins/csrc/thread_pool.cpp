#include "thread_pool.h"

#include <chrono>
#include <new>
#include <stdexcept>
#include <utility>

namespace mbuild {
namespace {

constexpr std::align_val_t kCacheLine{64};

// Workers spin for longer than the gap between two steps, so they sleep only in an idle engine.
constexpr std::chrono::milliseconds kSpinTime{2};

// Returns false if `done` is still false after kSpinTime.
template <class Done>
bool spin_until(const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 256; ++i) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");  // `yield` does not wait on a core that has one thread
#endif
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

size_t checked_thread_count(int threads) {
  if (threads < 1) throw std::invalid_argument("a thread pool needs at least one thread");
  return threads;
}

}  // namespace

Scratch::~Scratch() { ::operator delete(data_, kCacheLine); }

void* Scratch::reserve(size_t bytes) {
  if (bytes > capacity_) {
    void* grown = ::operator new(bytes, kCacheLine);
    ::operator delete(data_, kCacheLine);
    data_ = grown;
    capacity_ = bytes;
  }
  return data_;
}

ThreadPool::ThreadPool(int threads) : lanes_(checked_thread_count(threads)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  epoch_ += 2;
  epoch_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void* ThreadPool::op_scratch(size_t bytes) { return op_.reserve(bytes); }

void* ThreadPool::shared_scratch(size_t bytes) { return shared_.reserve(bytes); }

void ThreadPool::reserve_thread_scratch(size_t bytes) {
  for (Lane& lane : lanes_) lane.scratch.reserve(bytes);
}

void* ThreadPool::thread_scratch(int thread) { return lanes_[thread].scratch.reserve(0); }

int64_t ThreadPool::take_most_tasks() { return std::exchange(most_tasks_, 0); }

// A model and its draft take turns on one caller's cores, so the other's workers sleep at once.
void ThreadPool::take_turn() {
  thread_local std::shared_ptr<std::atomic<bool>> previous;
  if (previous != resting_) {
    if (previous) *previous = true;
    previous = resting_;
  }
  if (*resting_) *resting_ = false;
}

void ThreadPool::run(int64_t tasks, const void* context, Call call) {
  if (tasks > most_tasks_) most_tasks_ = tasks;
  if (tasks <= 1 || workers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) call(context, task, 0);
    return;
  }
  take_turn();
  context_ = context;
  call_ = call;
  for (int thread = 0; thread < size(); ++thread) {
    lanes_[thread].next.store(tasks * thread / size(), std::memory_order_relaxed);
    lanes_[thread].end = tasks * (thread + 1) / size();
  }
  ++epoch_;
  epoch_.notify_all();
  drain(0);
  ++epoch_;
  while (!spin_until([this] { return inside_ == 0; })) {
  }
}

void ThreadPool::drain(int thread) {
  for (int offset = 0; offset < size(); ++offset) {
    Lane& lane = lanes_[(thread + offset) % size()];
    while (lane.next.load(std::memory_order_relaxed) < lane.end) {
      const int64_t task = lane.next.fetch_add(1, std::memory_order_relaxed);
      if (task < lane.end) call_(context_, task, thread);
    }
  }
}

void ThreadPool::work(int thread) {
  uint32_t seen = 0;
  while (!stopping_) {
    spin_until([&] { return epoch_ != seen || *resting_; });
    epoch_.wait(seen);
    seen = epoch_;
    if (seen % 2 == 0) continue;
    ++inside_;
    if (epoch_ == seen) drain(thread);
    --inside_;
  }
}

}  // namespace mbuild
