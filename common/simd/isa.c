#include "common/simd/isa.h"

#include <pthread.h>
#include <stdlib.h>
#include <strings.h>

static gw_isa best = GW_ISA_PORTABLE;

static void detect(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        best = GW_ISA_AVX2; /* every such processor has F16C too */
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        best = GW_ISA_AVX512;
#endif
    const char *limit = getenv("GRADWIRE_ISA");
    for (gw_isa isa = GW_ISA_PORTABLE; limit && isa < best; isa++)
        if (strcasecmp(limit, gw_isa_name(isa)) == 0)
            best = isa;
}

gw_isa gw_isa_best(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    return best;
}

const char *gw_isa_name(gw_isa isa) {
    return isa == GW_ISA_AVX512 ? "avx512" : isa == GW_ISA_AVX2 ? "avx2" : "portable";
}
