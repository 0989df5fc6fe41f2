#include "worker/data/roots.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LINK_LIMIT 40 /* the kernel's */

gw_status gw_roots_add_directory(gw_roots *roots, const char *directory, gw_error *error) {
    gw_path real;
    struct stat facts;
    if (!realpath(directory, real.text) || stat(real.text, &facts) != 0)
        return gw_fail_on_path(error, "find", directory);
    if (!S_ISDIR(facts.st_mode))
        return gw_fail(error, GW_INVALID, "%s is not a directory", directory);
    return gw_file_set_add(&roots->directories, real.text, error);
}

gw_status gw_roots_add_path(gw_roots *roots, const char *path, gw_error *error) {
    gw_path whole;
    GW_TRY(gw_path_absolute(&whole, ".", path, error));
    return gw_file_set_add(&roots->paths, whole.text, error);
}

void gw_roots_free(gw_roots *roots) {
    gw_file_set_free(&roots->directories);
    gw_file_set_free(&roots->paths);
}

bool gw_roots_have_path(const gw_roots *roots, const char *path) {
    for (size_t i = 0; i < roots->paths.count; i++)
        if (strcmp(roots->paths.names[i], path) == 0)
            return true;
    return false;
}

static void drop_last_name(gw_path *path) {
    char *slash = strrchr(path->text, '/');
    *(slash ? slash : path->text) = '\0';
}

/* Like realpath, but a name that is missing or hidden from us is kept as it is. So a glob resolves,
 * and "/private/maybe/../../data" does not tell whether /private/maybe exists. "/" comes out empty.
 */
static bool follow_links(const char *path, gw_path *real) {
    gw_path rest, target;
    snprintf(rest.text, sizeof rest.text, "%s", path);
    real->text[0] = '\0';
    unsigned links = 0;
    for (const char *name = rest.text; *(name += strspn(name, "/"));) {
        size_t length = strcspn(name, "/"), used = strlen(real->text);
        bool is_dots = length <= 2 && strspn(name, ".") == length;
        if (used + 1 + length >= sizeof real->text)
            return false;
        if (!is_dots)
            snprintf(real->text + used, length + 2, "/%s", name);
        name += length;
        ssize_t size = is_dots ? -1 : readlink(real->text, target.text, sizeof target.text);
        if (is_dots ? length == 2 : size > 0)
            drop_last_name(real);
        if (size <= 0)
            continue;
        if (++links > LINK_LIMIT || (size_t)size + strlen(name) >= sizeof target.text)
            return false;
        memcpy(target.text + size, name, strlen(name) + 1);
        rest = target;
        name = rest.text;
        if (name[0] == '/')
            real->text[0] = '\0';
    }
    return true;
}

static bool lies_in(const char *path, const char *root) {
    size_t length = root[1] ? strlen(root) : 0;
    return strncmp(path, root, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

gw_status gw_roots_resolve(const gw_roots *roots, const char *path, gw_path *real,
                           gw_error *error) {
    bool is_known = path[0] == '/' && follow_links(path, real);
    if (is_known && !real->text[0])
        *real = (gw_path){"/"};
    for (size_t i = 0; is_known && i < roots->directories.count; i++)
        if (lies_in(real->text, roots->directories.names[i]))
            return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "%.200s does not lead into a --data-root of this worker: have submit upload it, "
                   "or start the workers with --data-root DIR",
                   path);
}

gw_status gw_roots_check_entry(const gw_roots *roots, const char *path, gw_error *error) {
    gw_path real;
    if (!roots || (readlink(path, real.text, 1) < 0 && errno == EINVAL))
        return GW_OK;
    return gw_roots_resolve(roots, path, &real, error);
}

gw_status gw_roots_check_entries(const gw_roots *roots, const char *directory, gw_error *error) {
    if (!roots)
        return GW_OK;
    DIR *all = opendir(directory);
    if (!all)
        return gw_fail_on_path(error, "read", directory);
    gw_status status = GW_OK;
    gw_path path;
    for (const struct dirent *found; status == GW_OK && (found = readdir(all));)
        if ((status = gw_path_join(&path, directory, found->d_name, error)) == GW_OK)
            status = gw_roots_check_entry(roots, path.text, error);
    closedir(all);
    return status;
}
