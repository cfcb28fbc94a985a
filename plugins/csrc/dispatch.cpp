#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>

#include "kernels.h"

namespace mbuild {

extern const Kernels kAmxKernels, kAvx512Bf16Kernels, kAvx512Kernels, kAvx2Kernels,
    kPortableKernels;
extern const Kernels kAmxEmulatedKernels, kAvx512Bf16EmulatedKernels;

namespace {

[[maybe_unused]] Kernels with_vnni(Kernels kernels, const char* name, const List<Op>& ops) {
  kernels.name = name;
  kernels.integer_ops = &ops;
  return kernels;
}

#if defined(__x86_64__)
// Linux lets a process use AMX's tiles only once it has asked.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> versions;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (avx512_vnni && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16")) {
    if (may_use_amx()) versions.push_back(&kAmxKernels);
    versions.push_back(&kAvx512Bf16Kernels);
  }
  static const Kernels kAvx512Vnni = with_vnni(kAvx512Kernels, "avx512_vnni", kAvx512VnniOps);
  static const Kernels kAvx2Vnni = with_vnni(kAvx2Kernels, "avx2_vnni", kAvx2VnniOps);
  if (avx512_vnni) versions.push_back(&kAvx512Vnni);
  if (avx512) versions.push_back(&kAvx512Kernels);
  if (avx2 && __builtin_cpu_supports("avxvnni")) versions.push_back(&kAvx2Vnni);
  if (avx2) versions.push_back(&kAvx2Kernels);
#endif
  versions.push_back(&kPortableKernels);
#if defined(MBUILD_EMULATE_AVX512)
  if (avx2) versions.insert(versions.end(), {&kAmxEmulatedKernels, &kAvx512Bf16EmulatedKernels});
#endif
  return versions;
}

}  // namespace

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels* version : supported()) names.emplace_back(version->name);
  return names;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* version : supported()) {
    if (name == version->name) return *version;
  }
  throw std::invalid_argument("this processor cannot run the '" + name + "' kernels");
}

const Op& find_op(const Kernels& kernels, const std::string& name) {
  for (const List<Op>& ops : {kernels.ops, *kernels.integer_ops}) {
    for (size_t i = 0; i < ops.size; ++i) {
      if (name == ops.items[i].name) return ops.items[i];
    }
  }
  throw std::invalid_argument("the CPU has no kernel for the op " + name);
}

}  // namespace mbuild
