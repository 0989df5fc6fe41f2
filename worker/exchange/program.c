#include "worker/exchange/program.h"

#include "common/base/numbers.h"
#include "common/session/environment.h"

enum {
    DEFAULT_CONNECT_TIMEOUT_MS = 5000
};

gw_status gw_program_describe_node(const gw_program_options *options, gw_node_options *node,
                                   gw_error *error) {
    node->security.insecure = options->insecure;
    node->connect_timeout_ms =
        options->connect_timeout_ms ? options->connect_timeout_ms : DEFAULT_CONNECT_TIMEOUT_MS;
    GW_TRY(gw_environment_coordinator(options->coordinator, &node->coordinator, error));
    if (options->tls && !options->tls[0])
        return gw_fail(error, GW_INVALID,
                       "the option `tls` is empty: name a directory, or leave it out");
    return gw_environment_security(options->tls, GW_NODES, &node->security, error);
}

gw_status gw_program_open(gw_program *program, const char *device, gw_error *error) {
    gw_device_choice choice = {GW_BACKEND_CPU};
    if (device && (gw_device_choice_parse(device, &choice, error) != GW_OK ||
                   choice.backend == GW_BACKEND_AUTO))
        return gw_fail(error, GW_INVALID,
                       "'%.80s' is not where gradients can lie: use cpu or cuda:N", device);
    program->staging = &gw_host_staging;
    if (choice.backend == GW_BACKEND_CPU)
        return GW_OK;
    const gw_backend_module *module;
    int count;
    if (gw_module_find_gpus(choice, &module, &count, error) ||
        module->open_staging(GW_MAX(choice.ordinal, 0), &program->staging, error))
        return gw_fail_within(error, "cannot use a GPU");
    program->module = module;
    return GW_OK;
}

void gw_program_close(gw_program *program) {
    if (program->module)
        program->module->close_staging(program->staging);
    program->module = NULL;
}

gw_status gw_program_ask(const gw_program *program, gw_error *error) {
    if (program->should_stop && program->should_stop(program->context))
        return gw_fail(error, GW_FAILED, "the program has interrupted its wait");
    return GW_OK;
}
