// Tests every CPU op against scalar references that share no code with it, where Python cannot:
// on Arm under QEMU, and under the sanitizers.
//
// With no arguments, it tests every instruction set that the processor has. Otherwise it tests
// those that are named, and the first must be the one that the runtime would choose.
#include "check.h"
#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "kernels/rows.h"

int main(int count, char** arguments) {
  const std::vector<std::string> available = mbuild::available_kernels();
  const std::vector<std::string> named(arguments + 1, arguments + count);
  CHECK(named.empty() || named[0] == available[0]);
  for (const std::string& name : named.empty() ? available : named) {
    Harness test(name);
    test_gemms_and_experts(test);
    test_attention(test);
    test_rows(test);
    test.expect_every_op_was_run();
    std::printf("The %s kernels agree with the references.\n", name.c_str());
  }
}
