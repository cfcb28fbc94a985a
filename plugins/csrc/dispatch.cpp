// Finds the instruction sets that this processor can run.
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>

#include "kernels.h"

namespace mbuild {

extern const Kernels kAmxKernels, kAvx512Bf16Kernels, kAvx512Kernels, kAvx2Kernels;
extern const Kernels kNeonBf16Kernels, kNeonKernels, kPortableKernels;
// These are in tests/csrc/emulated.
extern const Kernels kAmxEmulatedKernels, kAvx512Bf16EmulatedKernels;
extern const List<Op> kAvx512EmulatedOps, kAvx2VnniEmulatedOps;

namespace {

[[maybe_unused]] Kernels with_integer_ops(Kernels kernels, const char* name, const List<Op>& ops) {
  kernels.name = name;
  kernels.integer_ops = &ops;
  return kernels;
}

#if defined(__x86_64__)
bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("f16c");
}
#endif

#if defined(__x86_64__) && !defined(MBUILD_SANITIZE)
// Linux lets a process use AMX's tiles only once it has asked.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

void add_native(std::vector<Kernels>& versions) {
  if (!has_avx2()) return;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16")) {
        if (may_use_amx()) versions.push_back(kAmxKernels);
        versions.push_back(kAvx512Bf16Kernels);
      }
      versions.push_back(with_integer_ops(kAvx512Kernels, "avx512_vnni", kAvx512VnniOps));
    }
    versions.push_back(kAvx512Kernels);
  }
  if (__builtin_cpu_supports("avxvnni")) {
    versions.push_back(with_integer_ops(kAvx2Kernels, "avx2_vnni", kAvx2VnniOps));
  }
  versions.push_back(kAvx2Kernels);
}
#elif defined(__aarch64__) && !defined(MBUILD_SANITIZE)
void add_native(std::vector<Kernels>& versions) {
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which older C libraries do not name
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & kBf16) versions.push_back(kNeonBf16Kernels);
    versions.push_back(with_integer_ops(kNeonKernels, "neon_dotprod", kNeonDotprodOps));
  }
  versions.push_back(kNeonKernels);
}
#else
void add_native(std::vector<Kernels>&) {}
#endif

const std::vector<Kernels>& supported() {
  static const std::vector<Kernels> kVersions = [] {
    std::vector<Kernels> versions;
    add_native(versions);
    versions.push_back(kPortableKernels);
#if defined(__x86_64__) && (defined(MBUILD_DEVELOPMENT) || defined(MBUILD_SANITIZE))
    if (has_avx2()) versions.push_back(kAmxEmulatedKernels);
#endif
#if defined(__x86_64__) && defined(MBUILD_DEVELOPMENT)
    if (has_avx2()) {
      const auto add_integer_ops = [&](const char* name, const List<Op>& ops) {
        versions.push_back(with_integer_ops(kAvx2Kernels, name, ops));
      };
      versions.push_back(kAvx512Bf16EmulatedKernels);
      add_integer_ops("avx512_vnni_integers_emulated", *kAvx512Bf16EmulatedKernels.integer_ops);
      add_integer_ops("avx512_integers_emulated", kAvx512EmulatedOps);
      add_integer_ops("avx2_vnni_integers_emulated", kAvx2VnniEmulatedOps);
    }
#endif
    return versions;
  }();
  return kVersions;
}

}  // namespace

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels& version : supported()) names.emplace_back(version.name);
  return names;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels& version : supported()) {
    if (name == version.name) return version;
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
