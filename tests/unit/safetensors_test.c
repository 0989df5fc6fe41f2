#include "common/formats/safetensors.h"
#include "tests/support/check.h"

TEST(a_count_whose_bytes_wrap_around_does_not_fit_a_small_tensor) {
    gw_stored_tensor tensor = {"a", "F32", .size = 8};
    assert_ok(gw_stored_tensor_check(&tensor, 2, &error));
    assert_fails(gw_stored_tensor_check(&tensor, 2 + (1ULL << 62), &error), GW_INVALID,
                 "does not fit its shape");
}
