#include "worker/backend/select.h"

#include "common/base/text.h"
#include "worker/backend/cpu/cpu.h"

/* Leaves out those that the trainer cannot use, and fails if that is all. */
static gw_status list_gpus(gw_device_choice choice, const gw_backend_module **module,
                           gw_device_survey *survey, gw_error *error) {
    int count;
    GW_TRY(gw_module_find_gpus(choice, module, &count, error));
    for (int ordinal = 0; ordinal < count && survey->gpus < GW_GPU_LIMIT; ordinal++)
        if ((choice.ordinal < 0 || ordinal == choice.ordinal) &&
            (*module)->check_training(ordinal, error) == GW_OK)
            survey->ordinals[survey->gpus++] = ordinal;
    return survey->gpus > 0 ? GW_OK : error->status;
}

static gw_status survey_with(gw_device_choice choice, const gw_backend_module **module,
                             gw_device_survey *survey, gw_error *error) {
    *survey = (gw_device_survey){.reason = "as asked"};
    if (choice.backend == GW_BACKEND_CPU)
        return GW_OK;
    gw_status status = list_gpus(choice, module, survey, error);
    if (choice.backend == GW_BACKEND_CUDA)
        return status == GW_OK ? GW_OK : gw_fail_within(error, "cannot use a GPU");
    if (status == GW_OK) {
        gw_format(survey->reason, sizeof survey->reason, "since this machine has %d usable GPU%s",
                  survey->gpus, survey->gpus == 1 ? "" : "s");
    } else {
        survey->gpus = 0;
        gw_format(survey->reason, sizeof survey->reason, "since %s", error->message);
    }
    return GW_OK;
}

gw_status gw_device_survey_machine(gw_device_choice choice, gw_device_survey *survey,
                                   gw_error *error) {
    const gw_backend_module *module;
    return survey_with(choice, &module, survey, error);
}

gw_status gw_device_open(gw_device_choice choice, uint32_t threads, gw_device **device,
                         gw_device_survey *survey, gw_error *error) {
    const gw_backend_module *module = NULL;
    GW_TRY(survey_with(choice, &module, survey, error));
    if (survey->gpus == 0 || !module)
        return gw_cpu_create(threads, device, error);
    return module->open(survey->ordinals[0], device, error);
}
