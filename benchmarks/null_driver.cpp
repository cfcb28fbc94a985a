// A CUDA driver and an NCCL that do nothing, so that gpu_host_time.py times only the host.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace {

int succeed() { return 0; }

template <auto value>
int give(decltype(value)* out) {
  *out = value;
  return 0;
}

constexpr size_t kMemory = size_t{140} << 30;
size_t used = 0;

int attribute(int* out, int which, int) {
  constexpr int kMultiprocessors = 16, kMajor = 75;
  *out = which == kMultiprocessors ? 132 : which == kMajor ? 9 : 0;
  return 0;
}

int name(char* out, int size, int) {
  std::strncpy(out, "a do-nothing H200", size);
  return 0;
}

int memory(size_t* free, size_t* total) {
  *free = kMemory - used;
  *total = kMemory;
  return 0;
}

int allocate(uint64_t* address, size_t size) {
  *address = (uint64_t{1} << 40) + used;
  used += (size + 255) / 256 * 256;
  return 0;
}

int allocate_pinned(void** address, size_t size) {
  *address = std::calloc(size, 1);
  return 0;
}

}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char* symbol, void** function, int, uint64_t, int*) {
  static const std::map<std::string, void*> functions = {
      {"cuDriverGetVersion", reinterpret_cast<void*>(give<13000>)},
      {"cuDeviceGetCount", reinterpret_cast<void*>(give<8>)},
      {"cuDeviceTotalMem", reinterpret_cast<void*>(give<kMemory>)},
      {"cuDeviceGetAttribute", reinterpret_cast<void*>(attribute)},
      {"cuDeviceGetName", reinterpret_cast<void*>(name)},
      {"cuMemGetInfo", reinterpret_cast<void*>(memory)},
      {"cuMemAlloc", reinterpret_cast<void*>(allocate)},
      {"cuMemAllocHost", reinterpret_cast<void*>(allocate_pinned)},
  };
  const auto found = functions.find(symbol);
  *function = found == functions.end() ? reinterpret_cast<void*>(succeed) : found->second;
  return 0;
}

int ncclGetErrorString() { return 0; }
int ncclGetUniqueId() { return 0; }
int ncclCommInitRank() { return 0; }
int ncclAllReduce() { return 0; }
int ncclAllGather() { return 0; }
int ncclBroadcast() { return 0; }

}  // extern "C"
