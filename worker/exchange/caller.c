#include "worker/exchange/caller.h"

#include "common/base/memory.h"
#include "common/base/numbers.h"

static gw_status open_staging(gw_caller *caller, const char *device, gw_error *error) {
    gw_device_choice choice = {GW_BACKEND_CPU};
    if (device && (gw_device_choice_parse(device, &choice, error) != GW_OK ||
                   choice.backend == GW_BACKEND_AUTO))
        return gw_fail(error, GW_INVALID,
                       "'%.80s' is not where gradients can lie: use cpu or cuda:N", device);
    caller->staging = &gw_host_staging;
    if (choice.backend == GW_BACKEND_CPU)
        return GW_OK;
    const gw_backend_module *module;
    int count;
    if (gw_module_find_gpus(choice, &module, &count, error) ||
        module->open_staging(GW_MAX(choice.ordinal, 0), &caller->staging, error))
        return gw_fail_within(error, "cannot use a GPU");
    caller->module = module;
    return GW_OK;
}

gw_status gw_caller_open(gw_caller *caller, const char *device, const gw_tensor *manifest,
                         size_t tensor_count, gw_error *error) {
    GW_TRY(GW_NEW(caller->value_types, tensor_count, error));
    for (size_t i = 0; i < tensor_count; i++)
        caller->value_types[i] = gw_value_type_of(manifest[i].type);
    gw_status status = open_staging(caller, device, error);
    if (status != GW_OK)
        gw_caller_close(caller);
    return status;
}

void gw_caller_close(gw_caller *caller) {
    if (caller->module)
        caller->module->close_staging(caller->staging);
    caller->module = NULL;
    free(caller->value_types);
    caller->value_types = NULL;
}

gw_status gw_caller_ask(const gw_caller *caller, gw_error *error) {
    if (caller->should_stop && caller->should_stop(caller->context))
        return gw_fail(error, GW_FAILED, "the program has interrupted its wait");
    return GW_OK;
}
