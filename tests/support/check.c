#include "tests/support/check.h"

enum {
    TEST_LIMIT = 256
};

gw_error error;

static struct CMUnitTest tests[TEST_LIMIT];
static size_t test_count;

void check_enlist(const char *name, CMUnitTestFunction run) {
    if (test_count == TEST_LIMIT)
        abort();
    tests[test_count++] = (struct CMUnitTest){name, run, set_up, tear_down};
}

/* An argument picks the tests whose names match it; '*' matches anything. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return _cmocka_run_group_tests(argv[0], tests, test_count, NULL, NULL) != 0;
}
