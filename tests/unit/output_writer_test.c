/* Which lines of metrics a job's output has after the job has gone back to an earlier step. */
#include "server/coordinator/storage/output_writer.h"

#include "common/base/text.h"
#include "server/coordinator/storage/metrics_file.h"
#include "tests/support/check.h"

enum {
    TRACE_BYTES = 64
};

static gw_path directory;
static gw_loop *loop;
static gw_output_writer *writer;
static gw_values values; /* that the job has logged */

int set_up(void **state) {
    directory = (gw_path){"/tmp/gradwire-XXXXXX"};
    assert_non_null(mkdtemp(directory.text));
    assert_ok(gw_loop_create(&loop, &error));
    assert_ok(gw_output_writer_create(loop, directory.text, NULL, NULL, &writer, &error));
    return 0;
}

int tear_down(void **state) {
    gw_output_writer_stop(writer);
    gw_loop_destroy(loop);
    gw_output_writer_destroy(writer);
    gw_directory_remove(directory.text);
    gw_values_clear(&values);
    return 0;
}

static void ask(gw_output_task task, uint64_t step) {
    Gw__Metrics metrics = GW__METRICS__INIT;
    Gw__JobStatus status = GW__JOB_STATUS__INIT;
    status.job_id = 77;
    status.output = directory.text;
    status.step = metrics.step = step;
    status.metrics = &metrics;
    status.values = values.items;
    status.n_values = values.count;
    gw_effects effects = {0};
    gw_effects_output(&effects, task, &status, 0);
    gw_piece packed = {gw_effect_bytes(&effects, effects.items), effects.items->size};
    assert_ok(gw_output_writer_do(writer, effects.items, packed, &error));
    gw_effects_free(&effects);
}

static bool add_step(void *trace, const gw_metrics_line *line) {
    gw_append(trace, TRACE_BYTES, "[%d]", (int)line->metrics.step);
    for (size_t i = 0; i < line->values.count; i++)
        gw_append(trace, TRACE_BYTES, "%s=%g", line->values.items[i]->name,
                  line->values.items[i]->value);
    return true;
}

static void expect_lines_backwards(const char *wanted) {
    char trace[TRACE_BYTES] = "";
    gw_metrics_file_read_back(directory.text, add_step, trace);
    assert_string_equal(trace, wanted);
}

TEST(the_step_that_a_job_goes_back_to_gets_the_line_that_it_lacks) {
    ask(GW_OUTPUT_BEGIN, 0);
    ask(GW_OUTPUT_RECORD, 1);
    ask(GW_OUTPUT_RECORD, 3);
    ask(GW_OUTPUT_BEGIN, 2);
    ask(GW_OUTPUT_RECORD, 2);
    expect_lines_backwards("[2][1]");
}

TEST(but_does_not_get_a_second_one) {
    ask(GW_OUTPUT_BEGIN, 0);
    for (uint64_t step = 1; step <= 3; step++)
        ask(GW_OUTPUT_RECORD, step);
    ask(GW_OUTPUT_BEGIN, 2);
    ask(GW_OUTPUT_RECORD, 2);
    ask(GW_OUTPUT_RECORD, 3);
    expect_lines_backwards("[3][2][1]");
}

TEST(a_value_is_in_the_line_of_its_step_alone_also_once_that_is_put_back) {
    ask(GW_OUTPUT_BEGIN, 0);
    ask(GW_OUTPUT_RECORD, 1);
    assert_ok(gw_values_set(&values, "eval/f1", 0.25, 2, &error));
    ask(GW_OUTPUT_RECORD, 2);
    ask(GW_OUTPUT_RECORD, 3);
    ask(GW_OUTPUT_BEGIN, 1);
    expect_lines_backwards("[1]");
    gw_values_rewind(&values, 1);
    ask(GW_OUTPUT_RECORD, 4);
    expect_lines_backwards("[4][3][2]eval/f1=0.25[1]");
}

TEST(the_longest_line_is_read_back_and_a_further_name_replaces_the_oldest) {
    ask(GW_OUTPUT_BEGIN, 0);
    for (uint64_t step = 1; step <= 2; step++) {
        for (int i = 0; i < GW_LOGGED_LIMIT; i++) {
            char name[GW_VALUE_NAME_BYTES];
            gw_format(name, sizeof name, "%031d-%031d", (int)step, i);
            assert_ok(gw_values_set(&values, name, -1.23456789012e-300, step, &error));
        }
        ask(GW_OUTPUT_RECORD, step);
    }
    Gw__Metrics metrics = GW__METRICS__INIT;
    Gw__Validation validation = GW__VALIDATION__INIT;
    gw_metrics_file_read_last(directory.text, &metrics, &validation);
    assert_int_equal(metrics.step, 2);
    assert_int_equal(values.count, GW_LOGGED_LIMIT);
}
