// The integer ops for NEON with `sdot`: Neoverse N1 (Graviton 2) on.
#include "isa/neon_integers.h"
#include "ops/integer/all.h"

namespace mbuild {
extern const List<Op> kNeonDotprodOps = kIntegerOpList;
}
