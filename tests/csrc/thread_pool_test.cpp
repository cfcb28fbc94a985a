// Tests the thread pool under ThreadSanitizer. Tasks touch plain memory, so a missing ordering in
// the pool shows as a data race.
#include "thread_pool.h"

#include <chrono>
#include <random>

#include "check.h"

using mbuild::ThreadPool;

namespace {

// Each loop reads what other threads wrote in the one before.
void run_loops(ThreadPool& pool, int loops) {
  std::mt19937 random(pool.size());
  std::vector<int> before(64, 0), after(64, 0);
  for (int loop = 0; loop < loops; ++loop) {
    const int tasks = random() % before.size();
    pool.reserve_thread_scratch(sizeof(int) * (1 + loop));
    pool.parallel_for(tasks, [&](int64_t task, int thread) {
      int* own = static_cast<int*>(pool.thread_scratch(thread));
      own[loop] = before[tasks - 1 - task];
      if (task % 16 == 0) std::this_thread::yield();  // lets the workers in, on few cores
      after[task] += 1 + own[loop] - loop;
    });
    for (int task = 0; task < std::ssize(after); ++task)
      CHECK(after[task] == loop + (task < tasks));
    before.assign(before.size(), loop + 1);
    after = before;
  }
}

}  // namespace

int main() {
  for (const int threads : {1, 2, 3, 8}) {
    ThreadPool pool(threads);
    run_loops(pool, 1000);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // the workers fall asleep
    std::thread([&] { run_loops(pool, 100); }).join();           // and another caller wakes them
  }
  for (int i = 0; i < 100; ++i) ThreadPool stopped_at_once(3);
}
