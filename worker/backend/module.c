#include "worker/backend/module.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

gw_status gw_device_choice_parse(const char *text, gw_device_choice *choice, gw_error *error) {
    static const char *const names[] = {"auto", "cpu", "cuda"};
    uint64_t ordinal;
    for (size_t i = 0; i < GW_COUNT(names); i++) {
        *choice = (gw_device_choice){(gw_backend)i, -1};
        if (strcasecmp(text, names[i]) == 0)
            return GW_OK;
    }
    if (strncasecmp(text, "cuda:", 5) != 0 || !gw_parse_integer(text + 5, &ordinal) ||
        ordinal > 1023)
        return gw_fail(error, GW_INVALID, "'%s' is not a device: use auto, cpu, cuda or cuda:N",
                       text);
    *choice = (gw_device_choice){GW_BACKEND_CUDA, (int)ordinal};
    return GW_OK;
}

/* Beside libgradwire, or in the lib directory beside the program's own. */
static gw_status usual_path(gw_path *path, gw_error *error) {
    static const char in_this_object = 0;
    Dl_info unused;
    struct link_map *object = NULL;
    dladdr1(&in_this_object, &unused, (void **)&object, RTLD_DL_LINKMAP);
    bool is_library = object && object->l_name[0];
    const char *own = is_library ? object->l_name : "/proc/self/exe";
    gw_path real, directory;
    if (!realpath(own, real.text))
        return gw_fail_on_path(error, "find", own);
    gw_path_parent(&directory, real.text);
    return gw_path_join(path, directory.text,
                        is_library ? GW_CUDA_MODULE_FILE : "../lib/" GW_CUDA_MODULE_FILE, error);
}

static gw_status find_module(gw_path *path, gw_error *error) {
    const char *given = getenv("GRADWIRE_CUDA_MODULE");
    if (given && given[0])
        return gw_path_absolute(path, ".", given, error);
    GW_TRY(usual_path(path, error));
    if (!gw_path_exists(path->text))
        return gw_fail(error, GW_INVALID,
                       "there is no %s (Gradwire was built without nvcc, or moved): install its "
                       "wheel, build it again with nvcc on the PATH, or set GRADWIRE_CUDA_MODULE",
                       path->text);
    if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL))
        return gw_fail(error, GW_INVALID,
                       "no NVIDIA driver is installed (libcuda.so.1 is missing)");
    return GW_OK;
}

/* A module stays loaded for good: CUDA's runtime cannot be unloaded safely. */
static gw_status load_module(const gw_backend_module **module, gw_error *error) {
    gw_path path;
    GW_TRY(find_module(&path, error));
    void *library = dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
    *module = library ? dlsym(library, GW_MODULE_SYMBOL) : NULL;
    if (!*module)
        return gw_fail(error, GW_INVALID, "the CUDA module does not load: %s", dlerror());
    if (strcmp((*module)->version, GW_VERSION) != 0)
        return gw_fail(error, GW_INVALID, "%s belongs to Gradwire %s, and this is " GW_VERSION,
                       path.text, (*module)->version);
    return GW_OK;
}

gw_status gw_module_find_gpus(gw_device_choice choice, const gw_backend_module **module, int *count,
                              gw_error *error) {
    GW_TRY(load_module(module, error));
    if ((*module)->is_emulated && choice.backend == GW_BACKEND_AUTO)
        return gw_fail(error, GW_INVALID, "the CUDA module is only an emulation");
    GW_TRY((*module)->count_devices(count, error));
    if (choice.ordinal >= *count)
        return gw_fail(error, GW_INVALID, "there is no cuda:%d, as this machine has %d GPU%s",
                       choice.ordinal, *count, *count == 1 ? "" : "s");
    return GW_OK;
}
