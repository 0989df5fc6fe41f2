/* CMocka, and assertions that show what went wrong. */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "common/base/error.h"
#include "common/base/numbers.h"

/* For calls to pass. The assertions below read it. */
extern gw_error error;

/* CMocka's failures do not return, but do not say so. */
#define FAIL(...)                                                                                  \
    do {                                                                                           \
        fail_msg(__VA_ARGS__);                                                                     \
        abort();                                                                                   \
    } while (0)

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != GW_OK)                                                                       \
            FAIL("%s failed: %s", #call, error.message);                                           \
    } while (0)

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        if (!strstr(text, part))                                                                   \
            FAIL("'%s' lacks '%s'", text, part);                                                   \
    } while (0)

#define assert_fails(call, wanted, words)                                                          \
    do {                                                                                           \
        assert_int_equal(call, wanted);                                                            \
        assert_contains(error.message, words);                                                     \
    } while (0)

/* A NaN fails. */
#define assert_near(value, expected, tolerance)                                                    \
    do {                                                                                           \
        double value_ = (value), expected_ = (expected);                                           \
        if (!(fabs(value_ - expected_) <= (tolerance)))                                            \
            FAIL("%s is %.17g, not %.17g", #value, value_, expected_);                             \
    } while (0)

/* A file may define these, to run around each of its tests. */
int set_up(void **state) __attribute__((weak));
int tear_down(void **state) __attribute__((weak));

void check_enlist(const char *name, CMUnitTestFunction run);

/* Defines a test and enlists it, so that none can be forgotten. */
#define TEST(name)                                                                                 \
    static void name(void **state);                                                                \
    __attribute__((constructor)) static void enlist_##name(void) {                                 \
        check_enlist(#name, name);                                                                 \
    }                                                                                              \
    static void name(void **state)
