/* `gradwire bench reduce`: one rank of a job that only averages, through the public library, and
 * checks every value that it gets back. */
#include <gradwire/gradwire.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/output.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/codec/codec.h"

enum {
    WARM_UP_STEPS = 2,
    TENSOR_VALUES = 1 << 20,
    SPARSE_STRIDE =
        11,       /* topk gets values that it keeps whole, so that its averages can be checked */
    PERIOD = 8191 /* a prime, so that a chunk in the wrong place shows */
};

typedef struct bench {
    gw_exchange_options options;
    gw_codec codec;
    size_t values, tensor_count;
    uint64_t steps, pause_ms;
    float *gradient;           /* the average replaces it, as in an all-reduce and in the trainer */
    float patterns[2][PERIOD]; /* this rank's, and the mean of all; within (-1, 1) */
    gw_exchange *exchange;
    gw_exchange *barrier; /* a job of one value, so that no rank is timed while another checks */
    double *times_ms;
    uint64_t wrong;
} bench;

static void make_patterns(bench *b) {
    for (size_t i = 0; i < PERIOD; i++) {
        double sum = 0;
        for (uint32_t rank = 0; rank < b->options.world; rank++) {
            float value = (float)(2 * gw_random_unit(gw_random(0, rank), i) - 1);
            value = b->codec == GW_CODEC_TOPK && (i + rank) % SPARSE_STRIDE ? 0 : value;
            b->patterns[0][i] = rank == b->options.rank ? value : b->patterns[0][i];
            sum += value;
        }
        b->patterns[1][i] = (float)(sum / b->options.world);
    }
}

/* Each step has the pattern at another phase, so that a stale average shows too. */
static size_t phase_of(uint64_t step) {
    return step * 16 % PERIOD;
}

static void fill(bench *b, uint64_t step) {
    for (size_t at = 0, phase = phase_of(step); at < b->values; at += PERIOD - phase, phase = 0)
        memcpy(b->gradient + at, b->patterns[0] + phase,
               GW_MIN(PERIOD - phase, b->values - at) * sizeof(float));
}

/* One rounding on the way there and one on the way back, and the sum's in fp32. */
static float error_bound(const bench *b) {
    /* A scale that is a power of two may double the first. topk's residual brings the last step's
     * rounding back. */
    static const float roundings[GW_JOB_CODEC_COUNT] = {0,          0x1p-9F,  0x1p-12F,
                                                        1.5F / 127, 1.5F / 7, 2.0F / 127};
    return 2 * roundings[b->codec] + (float)(b->options.world + 2) * 0x1p-24F;
}

static void count_wrong(bench *b, uint64_t step) {
    float bound = error_bound(b);
    size_t phase = phase_of(step);
    for (size_t at = 0; at < b->values; phase = 0) {
        size_t count = GW_MIN(PERIOD - phase, b->values - at);
        uint32_t wrong = 0;
        for (size_t i = 0; i < count; i++)
            wrong += !(fabsf(b->gradient[at + i] - b->patterns[1][phase + i]) <= bound);
        b->wrong += wrong;
        at += count;
    }
}

static gw_status join(bench *b, gw_error *error) {
    gw_tensor *manifest = NULL;
    gw_short_text *names = NULL;
    gw_status status = GW_NEW(manifest, b->tensor_count, error);
    if (status == GW_OK)
        status = GW_NEW(names, b->tensor_count, error);
    for (size_t i = 0; i < b->tensor_count && status == GW_OK; i++) {
        gw_format(names[i].text, sizeof names[i].text, "part.%zu", i);
        manifest[i] = (gw_tensor){
            names[i].text, GW_FLOAT32, 1, {GW_MIN(TENSOR_VALUES, b->values - i * TENSOR_VALUES)}};
    }
    if (status == GW_OK)
        status = gw_exchange_open(&b->options, manifest, b->tensor_count, &b->exchange, error);
    free(manifest);
    free(names);

    char name[GW_NAME_BYTES];
    gw_format(name, sizeof name, "%.55s.barrier", b->options.job);
    gw_exchange_options options = b->options;
    options.job = name;
    if (status == GW_OK)
        status = gw_exchange_open(&options, &(gw_tensor){.name = "nothing"}, 1, &b->barrier, error);
    for (size_t i = 0; i < b->tensor_count && status == GW_OK; i++)
        status = gw_exchange_bind(b->exchange, i, b->gradient + i * TENSOR_VALUES, error);
    return status;
}

static gw_status begin_step(const bench *b, gw_exchange *exchange, gw_error *error) {
    const gw_step *step;
    GW_TRY(gw_exchange_next(exchange, &step, error));
    return gw_exchange_begin(exchange, b->options.rank, 1, error);
}

static gw_status reduce(bench *b, double *time_ms, gw_error *error) {
    GW_TRY(begin_step(b, b->barrier, error));
    GW_TRY(gw_exchange_commit(b->barrier, NULL, error));
    GW_TRY(begin_step(b, b->exchange, error));
    int64_t began_us = gw_now_us();
    for (size_t i = b->tensor_count; i-- > 0;)
        GW_TRY(gw_exchange_push(b->exchange, i, b->gradient + i * TENSOR_VALUES, NULL, error));
    GW_TRY(gw_exchange_commit(b->exchange, NULL, error));
    *time_ms = (double)(gw_now_us() - began_us) / 1e3;
    /* Checking the values at once would keep other ranks on these cores from reading their clocks.
     */
    usleep((useconds_t)GW_MIN(*time_ms * 1e3 / 16, 10000));
    return GW_OK;
}

static gw_status measure(bench *b, gw_error *error) {
    GW_TRY(GW_NEW(b->gradient, b->values, error));
    GW_TRY(GW_NEW(b->times_ms, WARM_UP_STEPS + b->steps, error));
    make_patterns(b);
    GW_TRY(join(b, error));
    for (uint64_t step = 0; step < WARM_UP_STEPS + b->steps; step++) {
        fill(b, step);
        usleep((useconds_t)(1000 * b->pause_ms));
        GW_TRY(reduce(b, &b->times_ms[step], error));
        count_wrong(b, step);
    }
    return GW_OK;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void report(bench *b, bool json) {
    double *times_ms = b->times_ms + WARM_UP_STEPS;
    qsort(times_ms, b->steps, sizeof *times_ms, compare_times);
    double median_ms = (times_ms[(b->steps - 1) / 2] + times_ms[b->steps / 2]) / 2;
    double mean_ms = 0;
    for (uint64_t step = 0; step < b->steps; step++)
        mean_ms += times_ms[step] / (double)b->steps;
    const gw_statistics *statistics = gw_exchange_statistics(b->exchange);
    uint64_t sent = statistics->bytes_sent / statistics->steps;
    if (json)
        gw_print_json(json_pack("{s:f, s:f, s:f, s:f, s:I, s:I, s:I, s:I, s:s}", "median_ms",
                                median_ms, "mean_ms", mean_ms, "min_ms", times_ms[0], "max_ms",
                                times_ms[b->steps - 1], "wrong", (json_int_t)b->wrong, "steps",
                                (json_int_t)b->steps, "bytes_raw", (json_int_t)b->values * 4,
                                "bytes_sent", (json_int_t)sent, "codec", gw_codec_names[b->codec]));
    else
        printf("%s as %s (%s sent): median %.2f ms of %" PRIu64 " steps (%.2f to %.2f), %" PRIu64
               " wrong values\n",
               gw_bytes_text((double)b->values * 4).text, gw_codec_names[b->codec],
               gw_bytes_text((double)sent).text, median_ms, b->steps, times_ms[0],
               times_ms[b->steps - 1], b->wrong);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    bench b = {.options = GW_EXCHANGE_OPTIONS_INIT, .steps = 10};
    gw_exchange_options *options = &b.options;
    uint64_t rank = 0, world = 0, bytes = 0, threads = 0;
    options->codec = "none";
    const gw_flag flags[] = {
        {"--job", "NAME", GW_FLAG_TEXT, &options->job, "where the ranks meet", .required = true},
        {"--rank", "R", GW_FLAG_COUNT, &rank, "this one, from 0", 0, 4095, true},
        {"--world", "W", GW_FLAG_COUNT, &world, "how many ranks there are", 1, 4096, true},
        {"--size", "BYTES", GW_FLAG_BYTES, &bytes, "of the fp32 gradient", 4, 0x1p38, true},
        {"--codec", "CODEC", GW_FLAG_TEXT, &options->codec,
         "none (the default), bf16, fp16, int8, int4 or topk"},
        {"--steps", "N", GW_FLAG_COUNT, &b.steps, "timed, after 2 to warm up (default: 10)", 1,
         1e7},
        {"--pause", "TIME", GW_FLAG_DURATION, &b.pause_ms,
         "of silence before each step (default: none)", 0, 36e5},
        {"--threads", "N", GW_FLAG_COUNT, &threads,
         "for the network, and as many for the codec (default: half the cores, up to 8)", 1, 256},
        {"--timeout", "TIME", GW_FLAG_DURATION, &options->timeout_ms,
         "how long to wait for a rank or a server (default: 30s)", 1000, 864e5},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    GW_TRY(gw_codec_from_name(options->codec, &b.codec, error));
    gw_address_text coordinator = gw_address_format(&invocation->node.coordinator);
    options->coordinator = coordinator.text;
    options->insecure = invocation->node.security.insecure;
    options->tls = gw_credentials_directory(invocation->node.security.tls);
    options->rank = (uint32_t)rank;
    options->world = (uint32_t)world;
    options->threads = (uint32_t)threads;
    b.values = bytes / sizeof(float);
    b.tensor_count = GW_DIVIDE_UP(b.values, TENSOR_VALUES);
    if (bytes > gw_usable_memory_bytes())
        return gw_fail(error, GW_INVALID, "--size: a gradient of %s does not fit in memory",
                       gw_bytes_text((double)bytes).text);

    gw_status status = measure(&b, error);
    if (status == GW_OK)
        report(&b, invocation->json);
    gw_exchange_close(b.barrier);
    gw_exchange_close(b.exchange);
    free(b.gradient);
    free(b.times_ms);
    GW_TRY(status);
    invocation->is_reported = true;
    return b.wrong ? gw_fail(error, GW_FAILED, "%" PRIu64 " values were wrong", b.wrong) : GW_OK;
}

const gw_command gw_bench_reduce_command = {
    "bench reduce", "Time and check the averaging of a gradient, as one rank", GW_COMMAND_RANK,
    .run = run};
