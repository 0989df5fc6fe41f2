#include "common/base/cgroup.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/numbers.h"

/* One line of mountinfo. */
typedef struct mount {
    char *root, *point; /* the cgroup that is mounted, and where */
    char *type, *options;
} mount;

static FILE *open_in(const char *directory, const char *name) {
    gw_path path;
    gw_error ignored;
    return gw_path_join(&path, directory, name, &ignored) == GW_OK ? fopen(path.text, "re") : NULL;
}

/* The number at `position` on a file's first line, or 0 for "max", -1 or a missing file. */
static uint64_t read_number(const char *directory, const char *name, int position) {
    char line[128] = "";
    FILE *file = open_in(directory, name);
    if (!file)
        return 0;
    char *cursor = fgets(line, sizeof line, file);
    fclose(file);
    long long number = 0;
    for (int i = 0; cursor && i <= position; i++)
        number = strtoll(cursor, &cursor, 10);
    return number > 0 ? (uint64_t)number : 0;
}

/* A process that exceeds memory.high is not killed, but it is slowed to a crawl. */
static void tighten(gw_cgroup_limits *limits, const char *cgroup) {
    static const char *const memory_files[] = {"memory.max", "memory.high",
                                               "memory.limit_in_bytes"};
    for (size_t i = 0; i < GW_COUNT(memory_files); i++) {
        uint64_t bytes = read_number(cgroup, memory_files[i], 0);
        if (bytes)
            limits->memory_bytes = GW_MIN(limits->memory_bytes, bytes);
    }
    uint64_t quota = read_number(cgroup, "cpu.max", 0), period = read_number(cgroup, "cpu.max", 1);
    if (!quota) {
        quota = read_number(cgroup, "cpu.cfs_quota_us", 0);
        period = read_number(cgroup, "cpu.cfs_period_us", 0);
    }
    if (quota && period)
        limits->cores = GW_MIN(limits->cores, quota / period);
}

/* Whether a list with commas has that item. */
static bool has_item(const char *list, const char *item) {
    for (size_t length;; list += length + 1) {
        length = strcspn(list, ",");
        if (length == strlen(item) && strncmp(list, item, length) == 0)
            return true;
        if (!list[length])
            return false;
    }
}

/* Each line is "ID:CONTROLLERS:PATH". In version 2, the only controller is "". */
static bool find_own_cgroup(const char *process, const char *controller, gw_path *path) {
    FILE *file = open_in(process, "cgroup");
    char *line = NULL;
    size_t capacity = 0;
    bool is_found = false;
    while (file && !is_found && getline(&line, &capacity, file) > 0) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        is_found = rest && has_item(controllers, controller);
        if (is_found)
            snprintf(path->text, sizeof path->text, "%s", strsep(&rest, "\n"));
    }
    free(line);
    if (file)
        fclose(file);
    return is_found;
}

/* The kernel writes a space or a backslash in a path as \040 or \134. */
static char *unescape(char *path) {
    char *out = path;
    for (const char *in = path; *in;) {
        bool is_octal = in[0] == '\\' && strspn(in + 1, "01234567") >= 3;
        *out++ = (char)(is_octal ? (in[1] - '0') * 64 + (in[2] - '0') * 8 + (in[3] - '0') : *in);
        in += is_octal ? 4 : 1;
    }
    *out = '\0';
    return path;
}

/* "ID PARENT DEVICE ROOT POINT OPTIONS... - TYPE SOURCE OPTIONS". The result points into `line`. */
static bool parse_mount(char *line, mount *parsed) {
    char *rest = strstr(line, " - ");
    if (!rest)
        return false;
    *rest = '\0';
    rest += strlen(" - ");
    parsed->type = strsep(&rest, " ");
    strsep(&rest, " ");
    parsed->options = strsep(&rest, "\n");
    for (int field = 0; field < 4; field++)
        parsed->root = strsep(&line, " ");
    parsed->point = strsep(&line, " ");
    return parsed->options && parsed->point && unescape(parsed->root) && unescape(parsed->point);
}

/* A container may have only its own part of the hierarchy mounted. */
static void climb(gw_cgroup_limits *limits, const char *process, const mount *mounted,
                  const char *controller) {
    gw_path own, cgroup;
    size_t root_length = strcmp(mounted->root, "/") == 0 ? 0 : strlen(mounted->root);
    if (!find_own_cgroup(process, controller, &own) ||
        strncmp(own.text, mounted->root, root_length) != 0 ||
        (own.text[root_length] != '/' && own.text[root_length] != '\0') ||
        (size_t)snprintf(cgroup.text, sizeof cgroup.text, "%s%s", mounted->point,
                         own.text + root_length) >= sizeof cgroup.text)
        return;
    for (char *end = strchr(cgroup.text, '\0'); end;
         end = strrchr(cgroup.text + strlen(mounted->point), '/')) {
        *end = '\0';
        tighten(limits, cgroup.text);
    }
}

gw_cgroup_limits gw_cgroup_read_limits(const char *process) {
    static const char *const controllers[] = {"cpu", "memory"};
    gw_cgroup_limits limits = {UINT64_MAX, UINT64_MAX};
    FILE *file = open_in(process, "mountinfo");
    char *line = NULL;
    size_t capacity = 0;
    for (mount mounted; file && getline(&line, &capacity, file) > 0;) {
        if (!parse_mount(line, &mounted))
            continue;
        if (strcmp(mounted.type, "cgroup2") == 0)
            climb(&limits, process, &mounted, "");
        for (size_t i = 0; i < GW_COUNT(controllers); i++)
            if (strcmp(mounted.type, "cgroup") == 0 && has_item(mounted.options, controllers[i]))
                climb(&limits, process, &mounted, controllers[i]);
    }
    free(line);
    if (file)
        fclose(file);
    return limits;
}
