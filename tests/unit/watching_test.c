/* The page of metrics, the trace and the JSON log, where no real process leads to their edges. */
#include <jansson.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/trace.h"
#include "common/metrics/page.h"
#include "tests/support/check.h"

static char path[32];

int set_up(void **state) {
    return close(mkstemp(memcpy(path, "/tmp/gradwire-XXXXXX", sizeof "/tmp/gradwire-XXXXXX")));
}

int tear_down(void **state) {
    return unlink(path);
}

TEST(a_label_stays_text_whatever_it_holds) {
    char text[512];
    gw_page page = {fmemopen(text, sizeof text, "w")};
    gw_page_family(&page, "odd_total", "Help.");
    gw_page_sample(&page, GW_LABELS("name", "a\"} 1\nb\\\xff", "other", "é"), -INFINITY);
    fclose(page.out);
    assert_string_equal(text, "# HELP odd_total Help.\n# TYPE odd_total counter\n"
                              "odd_total{name=\"a\\\"} 1?b\\\\?\",other=\"é\"} -Inf\n");
}

TEST(a_histograms_buckets_count_all_up_to_and_with_their_bound) {
    char text[4096];
    gw_histogram times = {0};
    gw_histogram_add(&times, 0.25);
    gw_histogram_add(&times, 0.375);
    gw_histogram_add(&times, 1000);
    gw_page page = {fmemopen(text, sizeof text, "w")};
    gw_page_histogram(&page, "t", "Help.", &times);
    fclose(page.out);
    assert_contains(text,
                    "t_bucket{le=\"0.1\"} 0\nt_bucket{le=\"0.25\"} 1\nt_bucket{le=\"0.5\"} 2\n");
    assert_contains(text, "{le=\"250\"} 2\nt_bucket{le=\"+Inf\"} 3\nt_sum 1000.625\nt_count 3\n");
}

/* Of the spans in the file, and of those that it says were dropped. */
static json_int_t count_spans(void) {
    json_t *events = json_load_file(path, 0, NULL);
    assert_non_null(events);
    json_int_t count = 0;
    for (size_t i = 0; i < json_array_size(events); i++) {
        const json_t *event = json_array_get(events, i);
        count += json_object_get(event, "dur") != NULL;
        count += json_integer_value(json_object_get(json_object_get(event, "args"), "spans"));
    }
    json_decref(events);
    return count;
}

static void trace_spans(uint64_t limit_bytes, uint32_t count) {
    assert_ok(gw_trace_open(path, "a \"name\"", limit_bytes, &error));
    for (uint32_t i = 0; i < count; i++)
        GW_TRACE("span", gw_trace_now_us(), UINT32_MAX, "chunk", i);
    gw_trace_close();
}

TEST(spans_that_outrun_the_disk_are_counted) {
    trace_spans(GW_TRACE_LIMIT_BYTES, 100000);
    assert_int_equal(count_spans(), 100000);
}

TEST(a_trace_stops_at_its_limit_and_stays_whole) {
    struct stat facts;
    trace_spans(64 * GW_KIB, 5000);
    assert_int_equal(stat(path, &facts), 0);
    assert_in_range(facts.st_size, 56 * GW_KIB, 64 * GW_KIB);
    assert_in_range(count_spans(), 100, 4999);
}

TEST(a_trace_is_whole_before_it_is_closed) {
    assert_ok(gw_trace_open(path, "name", GW_MIB, &error));
    assert_int_equal(count_spans(), 0);
    gw_trace_close();
}

TEST(a_trace_that_the_disk_cuts_short_stays_whole) {
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){30000, usual.rlim_max});
    trace_spans(GW_MIB, 5000);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_in_range(count_spans(), 100, 300);
}

TEST(a_finished_trace_is_replaced) {
    trace_spans(GW_MIB, 100);
    trace_spans(GW_MIB, 3);
    assert_int_equal(count_spans(), 3);
}

/* What a message becomes, without the fields that every line has. */
static void assert_logged_as(const char *message, json_t *expected) {
    int own = dup(STDERR_FILENO);
    FILE *file = fopen(path, "w");
    dup2(fileno(file), STDERR_FILENO);
    gw_log_use_json(true);
    gw_log(GW_LOG_WARN, "%s", message);
    gw_log_use_json(false);
    dup2(own, STDERR_FILENO);
    close(own);
    fclose(file);
    json_t *line = json_load_file(path, JSON_REJECT_DUPLICATES, NULL);
    assert_int_equal(json_object_del(line, "time") | json_object_del(line, "level") |
                         json_object_del(line, "node"),
                     0);
    assert_true(json_equal(line, expected));
    json_decref(line);
    json_decref(expected);
}

TEST(a_log_line_is_one_object_whatever_its_message) {
    assert_logged_as("job=a step=12 lost \"b\"\\\n\xff",
                     json_pack("{ss si ss}", "job", "a", "step", 12, "message", "lost \"b\"\\??"));
    assert_logged_as("job=a step 3/9",
                     json_pack("{ss si ss}", "job", "a", "step", 3, "message", "step 3/9"));
    assert_logged_as("job=\", step=007", json_pack("{ss ss}", "job", "\",", "message", "step=007"));
    assert_logged_as("job=", json_pack("{ss ss}", "job", "", "message", ""));
    char quotes[1024] = "";
    memset(quotes, '"', sizeof quotes - 1);
    assert_logged_as(quotes, json_pack("{ss}", "message", quotes));
}
