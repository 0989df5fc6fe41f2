#include "common/settings/job_file.h"
#include "common/settings/setting_list.h"
#include "tests/fuzz/fuzz.h"

/* What `submit` accepts, the coordinator and the workers read as the same job. */
static void check_round_trip(const gw_settings *settings) {
    static gw_settings received;
    static gw_setting_list sent, again;
    gw_error error;
    gw_setting_list_init(&sent, settings);
    GW_ASSERT(gw_settings_from_list(&received, sent.items, sent.count, &error) == GW_OK);
    gw_setting_list_init(&again, &received);
    GW_ASSERT(again.count == sent.count);
    for (size_t i = 0; i < sent.count; i++)
        GW_ASSERT(strcmp(again.items[i]->value, sent.items[i]->value) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static gw_settings settings;
    gw_error error = {0};
    gw_settings_init(&settings);
    if (is_accepted(gw_job_file_parse(bytes, size, "/jobs/a.yaml", &settings, &error), &error) &&
        is_accepted(gw_settings_check(&settings, &error), &error))
        check_round_trip(&settings);
    return 0;
}
