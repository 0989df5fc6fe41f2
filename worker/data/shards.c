#include "worker/data/shards.h"

#include <ctype.h>
#include <dirent.h>
#include <fnmatch.h>
#include <fts.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

#define SHARD_LIMIT 1000000
#define PART_LIMIT 30

/* What follows the directories that exist. A name is matched a part at a time, and a set of places
 * has bit i where part i may come next; bit `count` is set in and below all that has matched. */
typedef struct pattern {
    gw_path text;
    const char *parts[PART_LIMIT];
    uint32_t count;
} pattern;

typedef struct identity {
    uint64_t device, inode;
} identity;

static bool is_directory(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

/* Points `*rest` at what is left of `path` after the deepest directory that exists. */
static void split(const char *path, gw_path *directory, const char **rest) {
    *directory = (gw_path){"/"};
    *rest = path;
    for (const char *end = path; *end;) {
        gw_path longer;
        end = strchrnul(end + 1, '/');
        snprintf(longer.text, sizeof longer.text, "%.*s", (int)(end - path), path);
        if (!is_directory(longer.text))
            return;
        *directory = longer;
        *rest = end;
    }
}

static gw_status parse_pattern(const char *text, pattern *out, gw_error *error) {
    char *position;
    snprintf(out->text.text, sizeof out->text.text, "%s", text);
    for (char *part = strtok_r(out->text.text, "/", &position); part;
         part = strtok_r(NULL, "/", &position)) {
        if (out->count == PART_LIMIT)
            return gw_fail(error, GW_INVALID, "the glob %s has over %d parts", text, PART_LIMIT);
        if (strcmp(part, ".") != 0)
            out->parts[out->count++] = part;
    }
    return GW_OK;
}

static bool is_any_depth(const pattern *glob, uint32_t place) {
    return place == glob->count || strcmp(glob->parts[place], "**") == 0;
}

/* The places after `name`, or those at the start if it is NULL. */
static uint32_t advance(const pattern *glob, uint32_t places, const char *name) {
    uint32_t next = !name;
    for (uint32_t i = 0; i <= glob->count; i++) {
        bool is_here = name && (places >> i & 1);
        if (is_here && is_any_depth(glob, i))
            next |= 1U << i;
        else if (is_here &&
                 (strcmp(glob->parts[i], name) == 0 || fnmatch(glob->parts[i], name, 0) == 0))
            next |= 2U << i;
        if (i < glob->count && (next >> i & 1) && is_any_depth(glob, i))
            next |= 2U << i; /* it may stand for no directory at all */
    }
    return next;
}

static gw_status visit(const FTSENT *found, const char *name, bool matches, gw_file_set *files,
                       gw_error *error) {
    GW_TRY(gw_walk_check(found, error));
    if (!matches || found->fts_info == FTS_D || found->fts_info == FTS_DP)
        return GW_OK;
    if (files->count == SHARD_LIMIT)
        return gw_fail(error, GW_INVALID, "%s has over %d files: join them into larger ones",
                       files->directory.text, SHARD_LIMIT);
    return gw_file_set_add(files, name, error);
}

/* A directory's `fts_number` is its set of places. */
static gw_status walk(const pattern *glob, const gw_roots *roots, gw_file_set *files,
                      gw_error *error) {
    char *top = files->directory.text;
    FTS *tree = fts_open((char *[]){top, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!tree)
        return gw_fail_on_path(error, "read", top);
    size_t top_length = strlen(top) - (top[strlen(top) - 1] == '/');
    gw_status status = GW_OK;
    for (FTSENT *found; status == GW_OK && (found = fts_read(tree));) {
        bool is_top = found->fts_level == FTS_ROOTLEVEL;
        uint32_t places =
            advance(glob, (uint32_t)found->fts_parent->fts_number, is_top ? NULL : found->fts_name);
        found->fts_number = (long)places;
        if (!is_top && (!places || found->fts_name[0] == '.'))
            fts_set(tree, found, FTS_SKIP);
        else if ((status = gw_roots_check_entry(roots, found->fts_path, error)) == GW_OK)
            status = visit(found, found->fts_path + top_length + !is_top, places >> glob->count,
                           files, error);
    }
    fts_close(tree);
    return status;
}

static const char *base_name(const char *name) {
    const char *slash = strrchr(name, '/');
    return slash ? slash + 1 : name;
}

/* A shard's number, as in train.00017, is no extension. */
static const char *extension(const char *name) {
    const char *dot = strrchr(base_name(name), '.');
    return dot && !isdigit((unsigned char)dot[1]) ? dot : "";
}

static bool describes_data(const char *name) {
    static const char *const globs[] = {
        "readme",   "readme.*", "licen[sc]e", "licen[sc]e.*", "copying",     "notice",
        "notice.*", "_success", "*sums",      "thumbs.db",    "desktop.ini", "*.json",
        "*.yaml",   "*.yml",    "*.toml",     "*.pkl",        "*.md5",       "*.sha256"};
    for (size_t i = 0; i < GW_COUNT(globs); i++)
        if (fnmatch(globs[i], base_name(name), FNM_CASEFOLD) == 0)
            return true;
    return false;
}

static int compare_names(const void *first, const void *second) {
    return strcmp(*(char *const *)first, *(char *const *)second);
}

/* Megatron's NAME.idx says where the documents of NAME.bin begin. `files` are in order. */
static bool is_index(const gw_file_set *files, const char *name) {
    gw_path tokens;
    if (strcmp(extension(name), ".idx") != 0)
        return false;
    snprintf(tokens.text, sizeof tokens.text, "%.*s.bin", (int)strlen(name) - 4, name);
    return bsearch(&(char *){tokens.text}, files->names, files->count, sizeof(char *),
                   compare_names) != NULL;
}

/* Drops the marked files, and says so. */
static void pass_over(gw_file_set *files, const bool *marks, const char *reason) {
    char names[200] = "";
    size_t kept = 0, dropped = 0;
    for (size_t i = 0; i < files->count; i++) {
        if (!marks[i]) {
            files->names[kept++] = files->names[i];
            continue;
        }
        if (dropped++ < 3)
            gw_append(names, sizeof names, "%s%s", dropped > 1 ? ", " : "", files->names[i]);
        free(files->names[i]);
    }
    files->count = kept;
    if (dropped > 3)
        gw_append(names, sizeof names, " and %zu more", dropped - 3);
    if (dropped > 0)
        gw_log(GW_LOG_INFO, "passing over %s in %s: %s", names, files->directory.text, reason);
}

static gw_status identify(const gw_file_set *files, size_t index, identity *out, gw_error *error) {
    gw_path path;
    struct stat facts;
    GW_TRY(gw_path_join(&path, files->directory.text, files->names[index], error));
    if (stat(path.text, &facts) != 0)
        return gw_fail_on_path(error, "open", path.text);
    *out = (identity){facts.st_dev, facts.st_ino};
    return GW_OK;
}

static int compare_identities(const void *first, const void *second) {
    return memcmp(first, second, sizeof(identity));
}

/* Validating on all of the training data is left to whoever asks for it. */
static gw_status drop_held_out(gw_file_set *files, const gw_file_set *held_out, identity *held,
                               bool *marks, gw_error *error) {
    size_t marked = 0;
    for (size_t i = 0; i < held_out->count; i++)
        if (identify(held_out, i, &held[i], error) != GW_OK)
            return GW_OK; /* reported, under its own key, when it is opened */
    qsort(held, held_out->count, sizeof *held, compare_identities);
    for (size_t i = 0; i < files->count; i++) {
        identity one;
        GW_TRY(identify(files, i, &one, error));
        marks[i] = bsearch(&one, held, held_out->count, sizeof one, compare_identities) != NULL;
        marked += marks[i];
    }
    if (marked < files->count)
        pass_over(files, marks, "held out for validation");
    return GW_OK;
}

static gw_status sift(gw_file_set *files, const gw_file_set *held_out, gw_error *error) {
    bool *marks;
    identity *held = NULL;
    GW_TRY(GW_NEW(marks, files->count, error));
    for (size_t i = 0; i < files->count; i++)
        marks[i] = describes_data(files->names[i]) || is_index(files, files->names[i]);
    pass_over(files, marks, "not data");
    gw_status status = GW_OK;
    if (held_out && held_out->count > 0 && (status = GW_NEW(held, held_out->count, error)) == GW_OK)
        status = drop_held_out(files, held_out, held, marks, error);
    free(held);
    free(marks);
    return status;
}

/* A name with a ? for each character outside ASCII, and for each letter with combining accents. */
static gw_path mask_accents(const char *name) {
    gw_path masked = {""};
    size_t length = 0;
    for (const uint8_t *at = (const uint8_t *)name; *at && *at != '/'; at++) {
        if (length > 0 && (*at == 0xcc || *at == 0xcd))
            masked.text[length - 1] = '?';
        else if ((*at & 0xc0) != 0x80)
            masked.text[length++] = (char)(*at < 0x80 ? *at : '?');
    }
    return masked;
}

/* An accent may be part of its letter or follow it, as in names from macOS. Both look the same. */
static gw_status check_spelling(const char *directory, const char *missing, gw_error *error) {
    gw_path wanted = mask_accents(missing);
    size_t length = strcspn(missing, "/");
    DIR *all = strlen(wanted.text) < length ? opendir(directory) : NULL;
    if (!all)
        return GW_OK;
    gw_status status = GW_OK;
    for (const struct dirent *found; status == GW_OK && (found = readdir(all));)
        if (strlen(found->d_name) != length &&
            strcmp(mask_accents(found->d_name).text, wanted.text) == 0)
            status = gw_fail(error, GW_INVALID,
                             "%s has no %.*s, but it has %s, whose accents may just be encoded "
                             "another way: copy its name, or write * for those letters",
                             directory, (int)length, missing, found->d_name);
    closedir(all);
    return status;
}

gw_status gw_shards_find(const char *path, const gw_file_set *held_out, gw_file_set *files,
                         gw_error *error) {
    return gw_shards_find_within(NULL, path, held_out, files, error);
}

gw_status gw_shards_find_within(const gw_roots *roots, const char *path,
                                const gw_file_set *held_out, gw_file_set *files, gw_error *error) {
    gw_path whole;
    pattern glob = {0};
    const char *rest;
    GW_TRY(gw_path_absolute(&whole, ".", path, error));
    split(whole.text, &files->directory, &rest);
    bool exists = gw_path_exists(path), is_glob = !exists && strpbrk(rest, "*?[");
    if (rest[0] && !exists && !is_glob)
        GW_TRY(check_spelling(files->directory.text, rest + 1, error));
    if (rest[0] && !is_glob)
        return gw_file_set_of_one(files, path, error);
    GW_TRY(parse_pattern(rest, &glob, error));
    GW_TRY(walk(&glob, roots, files, error));
    if (files->count > 0)
        qsort(files->names, files->count, sizeof(char *), compare_names);
    GW_TRY(sift(files, held_out, error));
    if (files->count == 0)
        return gw_fail(error, GW_INVALID, "%s %s no file of data", path,
                       glob.count ? "matches" : "holds");
    for (size_t i = 1; i < files->count; i++)
        if (strcasecmp(extension(files->names[0]), extension(files->names[i])) != 0)
            return gw_fail(error, GW_INVALID,
                           "%s has files of more than one kind, such as %s and %s: name the shards "
                           "with a glob that ends in their extension",
                           path, files->names[0], files->names[i]);
    return GW_OK;
}
