#include "common/codec/codec.h"
#include "common/settings/job_file.h"
#include "common/settings/setting_list.h"
#include "tests/support/check.h"
#include "worker/data/token_format.h"
#include "worker/trainer/schedule.h"

#define MODEL "model: {layers: 2, heads: 2, width: 8, context: 4}\n"
#define LEAST MODEL "data: {path: d.txt}\ntrain: {steps: 10, batch: 4}\n"

static gw_settings settings;

static gw_status parse(const char *text) {
    gw_settings_init(&settings);
    GW_TRY(gw_job_file_parse((const uint8_t *)text, strlen(text), "/jobs/tiny.yaml", &settings,
                             &error));
    return gw_settings_complete(&settings, &error);
}

TEST(a_least_job_has_defaults_its_file_s_name_and_paths_beside_it) {
    assert_ok(parse(LEAST));
    assert_string_equal(settings.name, "tiny");
    assert_string_equal(settings.data.path.text, "/jobs/d.txt");
    assert_int_equal(settings.exchange.codec, GW_CODEC_INT8);
    assert_int_equal(settings.exchange.timeout_ms, 30000);
    assert_int_equal(settings.data.prefetch, 3);
}

TEST(a_file_s_name_is_made_fit_for_a_job) {
    gw_settings_init(&settings);
    assert_ok(gw_job_file_parse((const uint8_t *)LEAST, strlen(LEAST), "_my job.v2.yaml", &settings,
                                &error));
    assert_string_equal(settings.name, "my-job.v2");
}

TEST(files_are_read_as_editors_save_them) {
    assert_ok(parse("\xef\xbb\xbf---\r\n" LEAST "optimizer:\r\n  lr: \"3e-4\"  # small\r\n"
                    "  schedule: Linear\r\nexchange.bucket: 25 MiB\r\nworkers:\r\n...\r\n"));
    assert_near(settings.optimizer.lr, 3e-4, 0);
    assert_int_equal(settings.optimizer.schedule, GW_SCHEDULE_LINEAR);
    assert_int_equal(settings.exchange.bucket_bytes, 25 << 20);
}

TEST(values_are_read_as_people_write_them) {
    assert_ok(parse("model:\r  {family: GPT2, layers: '2', heads: \"2\", width: 8.0, context: 4}\r"
                    "data:\r  path: mes données/[a] *.npy  \r  format: NPY\r  mounted: YES\r"
                    "  validation: '0.05'\rtrain: {steps: 2e3, batch: 1_000, precision: BF16}\r"
                    "optimizer: {lr: 3E-4, eps: .1e-7}\rexchange: {bucket: 25MB, timeout: 2 MIN,\r"
                    "  min_rate: '1.5 mib', codec: None}\rworkers: Null"));
    assert_int_equal(settings.model.layers + settings.model.heads + settings.model.width, 12);
    assert_string_equal(settings.data.path.text, "/jobs/mes données/[a] *.npy");
    assert_int_equal(settings.data.format, GW_TOKENS_NPY);
    assert_true(settings.data.mounted && settings.train.precision == 1);
    assert_near(settings.data.validation.fraction, 0.05, 0);
    assert_true(settings.train.steps == 2000 && settings.train.batch == 1000);
    assert_true(settings.optimizer.lr == 3e-4 && settings.optimizer.eps == 1e-8);
    assert_int_equal(settings.exchange.bucket_bytes, 25000000);
    assert_int_equal(settings.exchange.least_rate, 3 << 19);
    assert_int_equal(settings.exchange.timeout_ms, 120000);
    assert_int_equal(settings.exchange.codec, GW_CODEC_NONE);
}

TEST(a_file_in_utf16_is_read) {
    uint8_t bytes[2 * sizeof LEAST] = {0xff, 0xfe};
    for (size_t i = 0; LEAST[i]; i++)
        bytes[2 + 2 * i] = (uint8_t)LEAST[i];
    gw_settings_init(&settings);
    assert_ok(gw_job_file_parse(bytes, sizeof bytes, "a.yaml", &settings, &error));
    assert_int_equal(settings.train.batch, 4);
}

TEST(faults_name_the_line_the_key_and_the_fix) {
    static const char *const cases[][2] = {
        {LEAST "optimizer:\n  weigth_decay: 1",
         "tiny.yaml:5: unknown key 'optimizer.weigth_decay'; did you mean "
         "'optimizer.weight_decay'?"},
        {LEAST "optimiser: {lr: 1}", ":4: unknown key 'optimiser'; did you mean 'optimizer'?"},
        {LEAST "exchange: {lr: 1}", "did you mean 'optimizer.lr'?"},
        {LEAST "optimizer: {learning_rate: 1}", "did you mean 'optimizer.lr'?"},
        {LEAST "optimizer: {beta2: 1}",
         ":4: optimizer.beta2: 1 is out of range: it must be at least 0 and less than 1"},
        {LEAST "optimizer: {lr: '0,001'}", "'0,001' is not a number"},
        {LEAST "optimizer: {lr: [1]}", "takes a single value"},
        {LEAST "optimizer: {lr: }", "it has no value"},
        {LEAST "optimizer: {min_lr: 1}", ":4: optimizer.min_lr: 1 is above optimizer.lr"},
        {LEAST "exchange: {codec: int7}", "'int7' is not one of: none, bf16, fp16, int8"},
        {LEAST "exchange: int8", "exchange is a section"},
        {LEAST "train: {steps: 11}", ":4: train.steps is given twice, first at /jobs/tiny.yaml:3"},
        {LEAST "train: {slots: 5}", "5 slots cannot share a batch of 4"},
        {LEAST "train: {slots: -1}", "-1 is out of range"},
        {LEAST "data: {validation: 10%}", "'10%' is not a number"},
        {LEAST "model: {from: m}", ":1: model.layers: model.from decides this"},
        {LEAST "workers:\n\tmin: 2", "indent with spaces, not tabs"},
        {"# \u00a0\n" LEAST "name:\u00a0a\nworkers:", "line 5 has a no-break space"},
        {LEAST "exchange: {bucket: 25\u202fMiB}", "line 4 has a no-break space"},
        {LEAST "exchange: {codec: \u201cint8\u201d}", "line 4 has a curly quote"},
        {LEAST "optimizer: {lr: 3e\u22124}", "line 4 has a typeset minus"},
        {LEAST "---\n" LEAST, "one document"},
        {LEAST "optimizer: &a {lr: *a}", "takes a single value"},
        {"model: {layers: 2, width: 8, context: 4,\n  heads: 3}",
         ":2: model.heads: 3 heads do not divide the width of 8"},
        {MODEL, "the job needs data.path"},
        {"# nothing\n", "is empty"},
        {"name: caf\xe9\n", "not UTF-8"},
    };
    for (size_t i = 0; i < GW_COUNT(cases); i++)
        assert_fails(parse(cases[i][0]), GW_INVALID, cases[i][1]);
}

TEST(deep_nesting_of_any_kind_is_refused_with_the_limit) {
    static const char *const openings[] = {"[", "{", "{a: ", "- ", "? ", "[&a ", "!t ["};
    static char text[60001];
    for (size_t i = 0; i < GW_COUNT(openings); i++) {
        size_t length = strlen(openings[i]);
        for (size_t at = 0; at + 1 < sizeof text; at++)
            text[at] = openings[i][at % length];
        assert_fails(parse(text), GW_INVALID, ":1: the nesting is too deep: the limit is 16");
    }
    assert_fails(parse("name: [[[[[[[[[[[[[[[a]]]]]]]]]]]]]]]"), GW_INVALID, "a single value");
    assert_fails(parse("name: [[[[[[[[[[[[[[[[a]]]]]]]]]]]]]]]]"), GW_INVALID, "too deep");
    assert_fails(parse("&a {model: *a}"), GW_INVALID, "unknown key 'model.model'");
    assert_ok(parse(LEAST "# [[[[[[[[[[[[[[[[[\ndata.validation: '[[[[[[[[[[[[[[[[['"));
}

#define TUNING "model: {from: m}\ndata: {path: d.npy}\ntrain: {steps: 10, batch: 4}\n"

TEST(a_job_that_starts_from_a_model_gets_a_fine_tuning_rate_unless_it_gives_one) {
    static gw_settings received;
    gw_setting_list list;
    assert_ok(parse(LEAST));
    assert_near(settings.optimizer.lr, 1e-3, 0);
    assert_ok(parse(TUNING "optimizer: {lr: 1e-3}"));
    assert_near(settings.optimizer.lr, 1e-3, 0);
    assert_ok(parse(TUNING));
    gw_setting_list_init(&list, &settings);
    assert_ok(gw_settings_from_list(&received, list.items, list.count, &error));
    assert_near(received.optimizer.lr, 2e-5, 0);
    assert_fails(parse(TUNING "optimizer: {min_lr: 1e-4}"), GW_INVALID,
                 "0.0001 is above optimizer.lr, 2e-05 (the default with model.from)");
}

TEST(settings_cross_the_wire_exactly) {
    static gw_settings received;
    gw_setting_list list;
    assert_ok(parse(LEAST
                    "optimizer: {lr: 0.1234567890123456789}\ntrain.seed: 18446744073709551615\n"
                    "exchange: {timeout: 1.5s, codec: bf16}\ndata.validation: ./2024"));
    gw_setting_list_init(&list, &settings);
    assert_ok(gw_settings_from_list(&received, list.items, list.count, &error));
    assert_near(received.optimizer.lr, 0.1234567890123456789, 0);
    assert_int_equal(received.train.seed, UINT64_MAX);
    assert_int_equal(received.exchange.timeout_ms, 1500);
    assert_int_equal(received.exchange.codec, GW_CODEC_BF16);
    assert_string_equal(received.data.validation.path.text, "/jobs/./2024");
}

TEST(schedules_warm_up_and_then_fall) {
    assert_ok(parse(LEAST "optimizer: {lr: 1, min_lr: 0.2, warmup: 2}"));
    assert_near(gw_learning_rate(&settings, 1), 0.5, 0);
    assert_near(gw_learning_rate(&settings, 3), 1, 1e-15);
    assert_near(gw_learning_rate(&settings, 5), 0.2 + 0.4 * (1 + sqrt(0.5)), 1e-15);
    settings.optimizer.schedule = GW_SCHEDULE_LINEAR;
    assert_near(gw_learning_rate(&settings, 10), 0.3, 1e-15);
    settings.optimizer.schedule = GW_SCHEDULE_CONSTANT;
    assert_near(gw_learning_rate(&settings, 10), 1, 0);
}
