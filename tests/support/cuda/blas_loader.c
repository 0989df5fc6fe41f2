/* In place of the backend's loader: the emulated cuBLAS is part of the module. */
#include "worker/backend/cuda/internal.h"

#define ADDRESS(name) name,

gw_status gw_cuda_load_blas(const gw_cublas **cublas, gw_error *error) {
    static const gw_cublas emulated = {GW_CUBLAS_FUNCTIONS(ADDRESS)};
    *cublas = &emulated;
    return GW_OK;
}
