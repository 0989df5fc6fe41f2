#include "common/base/exact_math.h"
#include "common/base/quantity.h"
#include "common/base/random.h"
#include "tests/support/check.h"

TEST(sizes_and_times_are_read_as_people_write_them) {
    static const struct {
        gw_quantity kind;
        const char *text;
        uint64_t value;
    } cases[] = {{GW_QUANTITY_BYTES, "25MB", 25000000},
                 {GW_QUANTITY_BYTES, "25 MiB", 26214400},
                 {GW_QUANTITY_BYTES, "1.5kib", 1536},
                 {GW_QUANTITY_BYTES, "2Gi", 2147483648},
                 {GW_QUANTITY_DURATION, "30", 30000},
                 {GW_QUANTITY_DURATION, "1.5 s", 1500},
                 {GW_QUANTITY_DURATION, "2m", 120000},
                 {GW_QUANTITY_COUNT, "2e3", 2000},
                 {GW_QUANTITY_COUNT, "10_000", 10000},
                 {GW_QUANTITY_COUNT, "010", 10},
                 {GW_QUANTITY_COUNT, "18446744073709551615", UINT64_MAX}};
    for (size_t i = 0; i < GW_COUNT(cases); i++) {
        uint64_t value;
        assert_ok(gw_quantity_parse(cases[i].kind, (gw_bounds){0, 0x1p64}, cases[i].text, &value,
                                    &error));
        assert_int_equal(value, cases[i].value);
    }
}

TEST(what_is_not_quite_a_number_is_refused) {
    static const char *const texts[] = {"",
                                        "1,5",
                                        "1.5",
                                        "12abc",
                                        "0x10",
                                        "nan",
                                        "inf",
                                        "1 2",
                                        "1e999",
                                        "-1",
                                        "18446744073709551616"};
    for (size_t i = 0; i < GW_COUNT(texts); i++) {
        uint64_t value;
        assert_fails(
            gw_quantity_parse(GW_QUANTITY_COUNT, (gw_bounds){0, 0x1p64}, texts[i], &value, &error),
            GW_INVALID, texts[i]);
    }
}

TEST(formatted_text_is_one_line_of_valid_utf8) {
    char out[16];
    gw_format(out, sizeof out, "%s", "a\n\033[2Jé\xff");
    assert_string_equal(out, "a??[2Jé?");
    gw_format(out, 3, "aé"); /* cut within the character */
    assert_string_equal(out, "a?");
}

TEST(names_cannot_leave_a_directory) {
    assert_ok(gw_name_check("gpt2-small_v1.0", &error));
    assert_fails(gw_name_check("..", &error), GW_INVALID, "not a name");
    assert_fails(gw_name_check("a/b", &error), GW_INVALID, "not a name");
    assert_fails(gw_name_check("", &error), GW_INVALID, "not a name");
}

TEST(exact_functions_agree_with_libm) {
    for (int i = 1; i <= 1000; i++) {
        double x = i / 1000.0;
        assert_near(gw_exact_cos_pi(x), cos(M_PI * x), 1e-15);
        assert_near(gw_exact_log(x * x * x), log(x * x * x), 1e-14);
        assert_near(gw_exact_power(0.999, (uint64_t)i), pow(0.999, i), 1e-13);
    }
}

/* The first outputs of SplitMix64 for the seed 1234567, as Rosetta Code publishes them. */
TEST(the_generator_is_splitmix64) {
    assert_int_equal(gw_random(1234567, 0), 6457827717110365317ULL);
    assert_int_equal(gw_random(1234567, 1), 3203168211198807973ULL);
}

TEST(normal_draws_have_a_normal_distribution_s_moments) {
    enum {
        PAIRS = 200000
    };
    double moments[3] = {0};
    for (uint64_t i = 0; i < PAIRS; i++) {
        double pair[2];
        gw_random_normal_pair(5, i, pair);
        moments[0] += pair[0] + pair[1];
        moments[1] += pow(pair[0], 2) + pow(pair[1], 2);
        moments[2] += pow(pair[0], 4) + pow(pair[1], 4);
    }
    assert_near(moments[0] / (2 * PAIRS), 0, 0.01);
    assert_near(moments[1] / (2 * PAIRS), 1, 0.01);
    assert_near(moments[2] / (2 * PAIRS), 3, 0.06);
}

TEST(a_permutation_visits_everything_once_and_moves_most_of_it) {
    static const uint64_t counts[] = {1, 2, 3, 4, 5, 16, 17, 1000, 4097};
    for (size_t i = 0; i < GW_COUNT(counts); i++) {
        bool seen[4097] = {0};
        unsigned unmoved = 0;
        for (uint64_t index = 0; index < counts[i]; index++) {
            uint64_t place = gw_random_permute(9, index, counts[i]);
            assert_true(place < counts[i] && !seen[place]);
            seen[place] = true;
            unmoved += place == index;
        }
        assert_true(unmoved <= 6);
    }
}
