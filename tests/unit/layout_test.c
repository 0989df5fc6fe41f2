#include "common/base/random.h"
#include "common/manifest/manifest.h"
#include "common/manifest/planner.h"
#include "tests/support/check.h"
#include "tests/support/plans.h"

static void plan_layout(const gw_plan_request *request, gw_layout *layout) {
    gw_cuts cuts;
    assert_ok(gw_cuts_plan(request, &cuts, &error));
    assert_ok(gw_layout_init(layout, &cuts, &error));
    gw_cuts_free(&cuts);
}

static void check_cover(const gw_layout *layout, const gw_plan_request *request) {
    uint64_t covered[32] = {0};
    uint32_t last_tensor = UINT32_MAX;
    for (const gw_bucket *bucket = layout->buckets; bucket < layout->buckets + layout->bucket_count;
         bucket++) {
        uint64_t bucket_values = 0;
        for (uint32_t i = 0; i < bucket->chunks.count; i++) {
            const gw_chunk *chunk = &layout->chunks[bucket->chunks.first + i];
            assert_true(chunk->bytes <= 1100 * 1024);
            bucket_values += chunk->values;
            for (const gw_span *span = chunk->spans; span < chunk->spans + chunk->span_count;
                 span++) {
                assert_true(span->tensor <= last_tensor && span->offset % 256 == 0);
                assert_int_equal(chunk->coding.codec, request->is_exact[span->tensor]
                                                          ? GW_CODEC_NONE
                                                          : request->coding.codec);
                assert_int_equal(span->offset, covered[span->tensor]);
                covered[last_tensor = span->tensor] += span->count;
            }
        }
        assert_true(4 * bucket_values <= request->bucket_bytes);
    }
    for (size_t i = 0; i < request->tensor_count; i++) {
        assert_int_equal(covered[i], request->tensor_values[i]);
        if (4 * covered[i] <= request->bucket_bytes / 1024 * 1024)
            assert_true(layout->tensor_buckets[i].count <= 1);
    }
}

TEST(any_model_is_covered_once_in_backward_order_within_the_bucket_size) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t sizes[32] = {1}, draw = 0;
        for (size_t i = 1; i < 32; i++)
            sizes[i] = gw_random(seed, draw) % (1ULL << gw_random(seed, draw + 1) % 22), draw += 2;
        int is_exact[32];
        for (size_t i = 0; i < 32; i++)
            is_exact[i] = seed % 5 == 0 && gw_random(seed, draw + i) % 3 == 0;
        gw_plan_request request = {.coding =
                                       gw_coding_of((gw_codec)(seed % GW_JOB_CODEC_COUNT), 0.1),
                                   .is_exact = is_exact,
                                   .tensor_count = 1 + seed % 32,
                                   .tensor_values = sizes,
                                   .server_count = 1 + seed % 3,
                                   .server_weights = (double[]){1, 1, 1},
                                   .slots = 1 + (uint32_t)seed,
                                   .bucket_bytes = (1024ULL << seed % 15) + seed};
        gw_layout layout;
        plan_layout(&request, &layout);
        check_cover(&layout, &request);
        gw_layout_free(&layout);
    }
}

TEST(servers_get_shares_by_their_weights) {
    gw_layout layout;
    plan_layout(
        &(gw_plan_request){{GW_CODEC_NONE}, 1, 3, (uint64_t[]){60000000}, (double[]){1, 2, 3}, 4},
        &layout);
    double shares[3] = {0};
    for (uint32_t i = 0; i < layout.chunk_count; i++)
        shares[layout.chunks[i].server] += layout.chunks[i].values / 1e7;
    for (int server = 0; server < 3; server++)
        assert_near(shares[server], server + 1, 0.03);
    assert_int_equal(layout.bucket_count, 10); /* 240 MB in buckets of 25 MiB */
    gw_layout_free(&layout);
}

TEST(a_small_model_still_has_several_buckets) {
    gw_layout layout;
    plan_layout(&(gw_plan_request){{GW_CODEC_INT8}, 1, 1, (uint64_t[]){800000}, (double[]){1}, 4},
                &layout);
    assert_true(layout.bucket_count >= 4);
    gw_layout_free(&layout);
}

TEST(a_plan_whose_chunks_do_not_fit_is_refused) {
    static uint32_t wrong_values[][6] = {{256, 256, 256, 256, 256, 255},
                                         {256, 256, 256, 256, 256, 257},
                                         {100, 412, 256, 256, 256, 256},
                                         {0, 512, 256, 256, 256, 256}};
    gw_layout layout;
    Gw__Plan plan = small_plan();
    for (size_t i = 0; i < GW_COUNT(wrong_values); i++) {
        plan.chunk_values = wrong_values[i];
        assert_fails(gw_layout_from_plan(&layout, &plan, &error), GW_INVALID, "do not cover");
    }
    plan = small_plan();
    plan.n_servers = 1;
    assert_fails(gw_layout_from_plan(&layout, &plan, &error), GW_INVALID, "do not cover");
    plan = small_plan();
    plan.codec = (Gw__Codec)99;
    assert_fails(gw_layout_from_plan(&layout, &plan, &error), GW_INVALID, "number 99");
}

TEST(manifests_that_differ_are_told_apart_by_tensor_and_owner) {
    Gw__Tensor a = {.name = "a", .n_shape = 2, .shape = (uint64_t[]){2, 3}}, turned = a, b = a;
    turned.shape = (uint64_t[]){3, 2};
    b.name = "b";
    gw_manifest ours = {(Gw__Tensor *[]){&a, &b}, 2};
    assert_ok(gw_manifest_compare(ours, "x", ours, "y", &error));
    assert_fails(gw_manifest_compare((gw_manifest){(Gw__Tensor *[]){&turned, &b}, 2}, "x", ours,
                                     "y", &error),
                 GW_INVALID, "tensor a has shape [3, 2] on x but [2, 3] on y");
    assert_fails(
        gw_manifest_compare((gw_manifest){(Gw__Tensor *[]){&b, &a}, 2}, "x", ours, "y", &error),
        GW_INVALID, "tensor 0 is b on x but a on y");
    assert_fails(gw_manifest_compare((gw_manifest){ours.tensors, 1}, "x", ours, "y", &error),
                 GW_INVALID, "tensor b is on y but not on x");
    assert_fails(gw_manifest_check((gw_manifest){(Gw__Tensor *[]){&a, &turned}, 2}, &error),
                 GW_INVALID, "two tensors are named a");
    a.shape = (uint64_t[]){1ULL << 32, 1ULL << 32}; /* a product that wraps to 0 */
    assert_fails(gw_manifest_check(ours, &error), GW_INVALID, "must hold from 1 to");
}
