// The integer ops for AVX-VNNI, over an emulation of its one instruction.
#include <immintrin.h>

namespace {

// Widened to 16 bits, the even and the odd bytes are each multiplied and added in pairs.
__m256i dpbusd(__m256i sums, __m256i a, __m256i b) {
  const __m256i even = _mm256_madd_epi16(_mm256_and_si256(a, _mm256_set1_epi16(0xff)),
                                         _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8));
  const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
  return _mm256_add_epi32(sums, _mm256_add_epi32(even, odd));
}

}  // namespace

#undef _mm256_dpbusd_epi32
#define _mm256_dpbusd_epi32 dpbusd
#define kAvx2VnniOps kAvx2VnniEmulatedOps
#include "isa/avx2_vnni.cpp"
