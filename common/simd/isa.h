/* Chooses among the copies of a kernel file that were compiled for each instruction set. */
#pragma once

typedef enum gw_isa {
    GW_ISA_PORTABLE,
    GW_ISA_AVX2,
    GW_ISA_AVX512
} gw_isa;

/* The best that this processor has, unless GRADWIRE_ISA names a lesser one. */
gw_isa gw_isa_best(void);
const char *gw_isa_name(gw_isa isa);

/* Declares the tables that a kernel file defines as GW_ISA_NAME(name), and picks one of them. */
#define GW_ISA_DECLARE(type, name) extern const type name##_portable, name##_avx2, name##_avx512
#ifdef __x86_64__
#define GW_ISA_SELECT(name, isa)                                                                   \
    ((isa) == GW_ISA_AVX512 ? &name##_avx512                                                       \
     : (isa) == GW_ISA_AVX2 ? &name##_avx2                                                         \
                            : &name##_portable)
#else
#define GW_ISA_SELECT(name, isa) (&name##_portable)
#endif
