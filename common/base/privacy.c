#include "common/base/privacy.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"

#define ALL_READ (S_IRGRP | S_IROTH)
#define ALL_SEARCH (S_IXGRP | S_IXOTH)

static bool has_public_mode(const struct stat *facts) {
    mode_t needed = S_ISDIR(facts->st_mode) ? ALL_READ | ALL_SEARCH : ALL_READ;
    return (facts->st_mode & needed) == needed;
}

bool gw_path_is_public(const char *path) {
    gw_path real;
    struct stat facts;
    if (!realpath(path, real.text) || stat(real.text, &facts) != 0 || !has_public_mode(&facts))
        return false;
    for (char *slash; (slash = strrchr(real.text, '/')) && slash != real.text;) {
        *slash = '\0';
        if (stat(real.text, &facts) != 0 || (facts.st_mode & ALL_SEARCH) != ALL_SEARCH)
            return false;
    }
    return true;
}

bool gw_entry_is_public(const char *path, const struct stat *facts) {
    struct stat own;
    return has_public_mode(facts) && lstat(path, &own) == 0 &&
           (!S_ISLNK(own.st_mode) || gw_path_is_public(path));
}

bool gw_tree_is_public(const char *path) {
    FTS *tree = gw_path_is_public(path)
                    ? fts_open((char *[]){(char *)path, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL)
                    : NULL;
    if (!tree)
        return false;
    bool is_public = true;
    for (FTSENT *found; is_public && (found = fts_read(tree));)
        is_public =
            found->fts_info != FTS_NS && gw_entry_is_public(found->fts_path, found->fts_statp);
    fts_close(tree);
    return is_public;
}

bool gw_file_set_is_public(const gw_file_set *set) {
    for (size_t i = 0; i < set->count; i++) {
        gw_path path;
        gw_error ignored;
        if (gw_path_join(&path, set->directory.text, set->names[i], &ignored) != GW_OK ||
            !gw_path_is_public(path.text))
            return false;
    }
    return true;
}

void gw_path_make_private(const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0 || !(facts.st_mode & (S_IRWXG | S_IRWXO)))
        return;
    chmod(path, facts.st_mode & (S_ISGID | S_IRWXU));
    if (stat(path, &facts) == 0 && (facts.st_mode & S_IRWXO))
        gw_log(GW_LOG_WARN, "other users can reach %s, since %s", path,
               facts.st_uid == geteuid() ? "its file system does not let its mode be changed"
                                         : "it is another user's, who alone can change its mode");
}

gw_status gw_file_create_private(const char *path, gw_error *error) {
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0 && errno != EEXIST)
        return gw_fail_on_path(error, "create", path);
    if (file >= 0)
        close(file);
    gw_path_make_private(path);
    return GW_OK;
}

/* It is private from the start, so that nobody can open it meanwhile. */
static gw_status create_private(const char *path, gw_error *error) {
    gw_path own, parent;
    GW_TRY(gw_path_absolute(&own, ".", path, error));
    for (size_t end = strlen(own.text); end > 1 && own.text[end - 1] == '/';)
        own.text[--end] = '\0';
    gw_path_parent(&parent, own.text);
    GW_TRY(gw_directory_create(parent.text, error));
    if (mkdir(own.text, S_IRWXU) != 0 && errno != EEXIST)
        return gw_fail_on_path(error, "create the directory", own.text);
    return gw_directory_create(own.text, error); /* which refuses a file */
}

gw_status gw_directory_create_private(const char *path, gw_error *error) {
    GW_TRY(create_private(path, error));
    gw_path_make_private(path);
    return GW_OK;
}

static bool holds_only(const char *path, const char *const *names) {
    DIR *directory = opendir(path);
    if (!directory)
        return false;
    bool is_known = true;
    for (const struct dirent *found; is_known && (found = readdir(directory));) {
        is_known = strcmp(found->d_name, ".") == 0 || strcmp(found->d_name, "..") == 0;
        for (const char *const *name = names; *name; name++)
            is_known |= strcmp(found->d_name, *name) == 0;
    }
    closedir(directory);
    return is_known;
}

gw_status gw_directory_claim(const char *path, const char *const *our_names, gw_error *error) {
    GW_TRY(create_private(path, error));
    struct statx facts;
    if (statx(AT_FDCWD, path, 0, STATX_UID, &facts) == 0 && facts.stx_uid == geteuid() &&
        !(facts.stx_attributes & STATX_ATTR_MOUNT_ROOT) && holds_only(path, our_names))
        gw_path_make_private(path);
    return GW_OK;
}
