#include "cli/process/program.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

#define COORDINATOR "GRADWIRE_COORDINATOR="
#define DEVICES "CUDA_VISIBLE_DEVICES"

static const char *last_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_script(const char *word) {
    size_t length = strlen(word);
    return length > 3 && strcmp(word + length - 3, ".py") == 0;
}

static bool is_launcher(const char *word) {
    static const char *const names[] = {"torchrun", "accelerate", "torch.distributed.run",
                                        "torch.distributed.launch"};
    for (size_t i = 0; i < GW_COUNT(names); i++)
        if (strcmp(last_name(word), names[i]) == 0)
            return true;
    return false;
}

bool gw_program_is_launcher(char *const *command) {
    while (*command && !is_script(*command) && !is_launcher(*command))
        command++;
    return *command && is_launcher(*command);
}

void gw_program_name(char *const *command, char *name, size_t size) {
    const char *chosen = last_name(command[0]);
    for (char *const *word = command; *word; word++) {
        bool is_module = word > command && strcmp(word[-1], "-m") == 0 && !is_launcher(*word);
        if (is_module || is_script(*word)) {
            chosen = last_name(*word);
            break;
        }
    }
    gw_format(name, size, "%.*s", (int)strlen(chosen) - (is_script(chosen) ? 3 : 0), chosen);
}

/* The user's own list may name its GPUs in any order, and by their UUIDs. */
static void choose_device(uint32_t index, char *setting, size_t size) {
    const char *visible = getenv(DEVICES);
    if (!visible) {
        gw_format(setting, size, DEVICES "=%u", index);
        return;
    }
    for (uint32_t i = 0; i < index && strchr(visible, ','); i++)
        visible = strchr(visible, ',') + 1;
    gw_format(setting, size, DEVICES "=%.*s", (int)strcspn(visible, ","), visible);
}

static bool sets(const char *entry, const char *setting) {
    return setting[0] && strncmp(entry, setting, strcspn(setting, "=") + 1) == 0;
}

gw_status gw_program_start(const gw_program *program, uint32_t copy, const gw_address *coordinator,
                           gw_child *child, int outputs[2], gw_error *error) {
    char address[sizeof COORDINATOR + GW_ADDRESS_BYTES], device[256] = "", **environment;
    gw_format(address, sizeof address, COORDINATOR "%s", gw_address_format(coordinator).text);
    if (program->gpus > 0)
        choose_device(copy % (uint32_t)program->gpus, device, sizeof device);
    size_t inherited = 0, count = 0;
    while (environ[inherited])
        inherited++;
    GW_TRY(GW_NEW(environment, inherited + 3, error));
    for (size_t i = 0; i < inherited; i++)
        if (!sets(environ[i], address) && !sets(environ[i], device))
            environment[count++] = environ[i];
    environment[count++] = address;
    environment[count] = device[0] ? device : NULL;
    gw_status status = gw_child_start_command(child, program->command, environment, outputs, error);
    free(environment);
    return status;
}
