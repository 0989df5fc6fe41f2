/* The public library with gradients on a GPU, which a backend of ours stands in for the program to
 * fill. Nothing here waits for the device before a push, or before it reads an average. */
#include <gradwire/gradwire.h>

#include "common/base/random.h"
#include "tests/support/check.h"
#include "tests/support/services.h"
#include "worker/backend/select.h"

enum {
    VALUES = 70001,
    STEPS = 4
};

static const gw_tensor manifest[] = {{"first", GW_FLOAT32, 1, {3}},
                                     {"unaligned", GW_FLOAT32, 1, {VALUES - 3}}};
static gw_address_text address;

int set_up(void **state) {
    address = gw_services_start();
    return 0;
}

int tear_down(void **state) {
    gw_services_stop();
    return 0;
}

static gw_exchange *open_alone(const char *job, const char *codec, const char *device,
                               float *values) {
    gw_exchange *exchange;
    gw_exchange_options options = {sizeof options,        address.text,    job, 0, 1, codec,
                                   .bucket_bytes = 65536, .device = device};
    assert_ok(gw_exchange_open(&options, manifest, 2, &exchange, &error));
    assert_ok(gw_exchange_bind(exchange, 0, values, &error));
    assert_ok(gw_exchange_bind(exchange, 1, values + 3, &error));
    return exchange;
}

static void average(gw_exchange *exchange, const float *values, bool loses_server) {
    const gw_step *step;
    assert_ok(gw_exchange_next(exchange, &step, &error));
    assert_ok(gw_exchange_begin(exchange, 0, 3, &error));
    assert_ok(gw_exchange_push(exchange, 1, values + 3, NULL, &error));
    if (loses_server)
        gw_services_lose_server();
    assert_ok(gw_exchange_push(exchange, 0, values, NULL, &error));
    assert_ok(gw_exchange_commit(exchange, NULL, &error));
}

static void compare_with_the_cpu(const char *codec) {
    static float expected[VALUES];
    gw_device *device;
    gw_device_survey survey;
    float *pinned;
    assert_ok(gw_device_open((gw_device_choice){GW_BACKEND_CUDA, 1}, 1, &device, &survey, &error));
    assert_ok(
        gw_pool_allocate(device->pinned_memory, sizeof expected, NULL, (void **)&pinned, &error));
    float *values = gw_device_allocate(device, sizeof expected);
    gw_exchange *on_cpu = open_alone("cpu", codec, NULL, expected);
    gw_exchange *on_gpu = open_alone("gpu", codec, "cuda:1", values);
    gw_exchange_set_stream(on_gpu, device->stream);
    for (uint64_t step = 0; step < STEPS; step++) {
        for (size_t i = 0; i < VALUES; i++)
            expected[i] = pinned[i] = (float)(gw_random(step, i) % 100003) / 7;
        average(on_cpu, expected, false);
        device->table->upload(device, values, pinned, sizeof expected);
        average(on_gpu, values, step == 2);
        device->table->download(device, pinned, values, sizeof expected);
        assert_ok(gw_device_finish(device, &error));
        assert_memory_equal(pinned, expected, sizeof expected);
    }
    gw_exchange_close(on_gpu);
    gw_exchange_close(on_cpu);
    gw_device_destroy(device);
}

TEST(a_gpu_gets_the_cpu_s_bits_without_a_codec_although_a_server_is_lost) {
    compare_with_the_cpu("none");
}

TEST(a_gpu_gets_the_cpu_s_bits_with_int8_although_a_server_is_lost) {
    compare_with_the_cpu("int8");
}

TEST(a_gpu_that_is_not_there_is_refused) {
    gw_exchange *exchange;
    gw_exchange_options options = {sizeof options, address.text, "job", 0, 1, .device = "cuda:9"};
    assert_fails(gw_exchange_open(&options, manifest, 2, &exchange, &error), GW_INVALID,
                 "there is no cuda:9");
}
