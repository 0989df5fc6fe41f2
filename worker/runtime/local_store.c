#include "worker/runtime/local_store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/privacy.h"

#define STORE_DIRECTORY "local-checkpoints"
#define POSITION_FILE "position.json"
#define FORMAT_VERSION 1
#define WRITE_BYTES (8 * GW_MIB) /* between two looks at whether it is still wanted */

enum {
    POSITION_LIMIT_BYTES = 4096,
    LIFETIME_S = 30 * 24 * 3600,
    EMPTY_LIFETIME_S = 600 /* of an entry whose writer was killed before it had said what it is */
};

/* A path that is too long becomes empty, and then cannot be opened. */
static gw_path path_in(const char *directory, const char *name) {
    gw_path path = {""};
    gw_error unused;
    if (directory[0])
        gw_path_join(&path, directory, name, &unused);
    return path;
}

static gw_path store_path(const gw_cache *cache) {
    return path_in(cache->directory.text, STORE_DIRECTORY);
}

static gw_path entry_path(const gw_cache *cache, const gw_local_checkpoint *local) {
    char name[64];
    gw_format(name, sizeof name, "%016" PRIx64 "-%" PRIu64 "-%016" PRIx64, local->job_id,
              local->step, local->process_id);
    return path_in(store_path(cache).text, name);
}

gw_path gw_local_store_path(const gw_cache *cache, const gw_local_checkpoint *local) {
    return path_in(entry_path(cache, local).text, gw_checkpoint_name(local->step).text);
}

void gw_local_store_remove(const gw_cache *cache, const gw_local_checkpoint *local) {
    gw_directory_remove(entry_path(cache, local).text);
}

/* Where all may write, as in /var/tmp, another user could have made a directory on the way, in
 * order to read a state or to supply one. */
static gw_status check_is_ours(const gw_path *store, gw_error *error) {
    struct stat own, around;
    gw_path path = *store, parent;
    for (bool is_store = true; strcmp(path.text, "/") != 0 && strchr(path.text, '/');
         is_store = false, path = parent) {
        gw_path_parent(&parent, path.text);
        if (lstat(path.text, &own) != 0 || stat(parent.text, &around) != 0)
            return gw_fail_on_path(error, "find", path.text);
        if (own.st_uid != geteuid() &&
            (is_store || ((around.st_mode & S_IWOTH) && own.st_uid != around.st_uid)))
            return gw_fail(error, GW_INVALID, "%.200s belongs to another user (%u)", path.text,
                           own.st_uid);
    }
    return GW_OK;
}

/* ---- Listing. ---- */

static bool parse_id(const char *text, uint64_t *id) {
    *id = strtoull(text, NULL, 16);
    return strlen(text) == 16 && strspn(text, "0123456789abcdef") == 16;
}

/* An entry of a later format is not this release's to use, and is left alone until it is too old.
 */
static bool read_position(const char *entry, gw_local_checkpoint *local) {
    gw_mapped_file file;
    gw_error unused;
    if (gw_file_map(&file, path_in(entry, POSITION_FILE).text, &unused) != GW_OK)
        return false;
    json_t *document = file.size > 0 && file.size <= POSITION_LIMIT_BYTES
                           ? json_loadb((const char *)file.bytes, file.size, 0, NULL)
                           : NULL;
    gw_file_unmap(&file);
    json_int_t format = 0, step = 0, generation = 0, bytes = 0;
    const char *job_id, *chain, *process_id;
    bool is_known = json_unpack(document, "{s:I, s:s, s:I, s:s, s:I, s:s, s:I}", "format", &format,
                                "job_id", &job_id, "step", &step, "chain", &chain, "generation",
                                &generation, "process_id", &process_id, "bytes", &bytes) == 0 &&
                    format == FORMAT_VERSION && step > 0 && generation >= 0 && bytes >= 0 &&
                    bytes <= (json_int_t)1 << 56 && parse_id(job_id, &local->job_id) &&
                    parse_id(chain, &local->chain) && parse_id(process_id, &local->process_id);
    json_decref(document);
    local->step = (uint64_t)step;
    local->generation = (uint64_t)generation;
    local->bytes = (uint64_t)bytes;
    return is_known;
}

typedef struct dated_list {
    gw_local_list *list;
    time_t times[GW_LOCAL_CHECKPOINT_LIMIT];
} dated_list;

static void insert(const gw_cache *cache, dated_list *found, const gw_local_checkpoint *local,
                   time_t written) {
    gw_local_list *list = found->list;
    if (list->count == GW_LOCAL_CHECKPOINT_LIMIT) {
        bool is_oldest = written < found->times[list->count - 1];
        gw_local_store_remove(cache, is_oldest ? local : &list->items[--list->count]);
        if (is_oldest)
            return;
    }
    size_t place = list->count++;
    for (; place > 0 && found->times[place - 1] < written; place--) {
        list->items[place] = list->items[place - 1];
        found->times[place] = found->times[place - 1];
    }
    list->items[place] = *local;
    found->times[place] = written;
}

static void consider(const gw_cache *cache, const gw_path *entry, dated_list *found) {
    struct stat facts;
    gw_local_checkpoint local = {0};
    if (lstat(entry->text, &facts) != 0 || !S_ISDIR(facts.st_mode))
        return;
    bool has_position = gw_path_exists(path_in(entry->text, POSITION_FILE).text);
    if (time(NULL) - facts.st_mtime > (has_position ? LIFETIME_S : EMPTY_LIFETIME_S)) {
        gw_directory_remove(entry->text);
    } else if (read_position(entry->text, &local) &&
               strcmp(entry_path(cache, &local).text, entry->text) == 0) {
        gw_path checkpoint = gw_local_store_path(cache, &local);
        local.is_whole = gw_path_exists(path_in(checkpoint.text, GW_CHECKPOINT_FILE).text);
        insert(cache, found, &local, facts.st_mtime);
    }
}

/* Whatever a user has put there under another name is the user's. */
static bool is_entry_name(const char *name) {
    return strspn(name, "0123456789abcdef") == 16 && name[16] == '-' &&
           name[strspn(name, "0123456789abcdef-")] == '\0';
}

void gw_local_store_list(const gw_cache *cache, gw_local_list *list) {
    gw_error unused; /* writing reports it */
    gw_path store = store_path(cache);
    dated_list found = {list};
    list->count = 0;
    DIR *directory = check_is_ours(&store, &unused) == GW_OK ? opendir(store.text) : NULL;
    if (!directory)
        return;
    for (const struct dirent *each; (each = readdir(directory));) {
        gw_path entry = path_in(store.text, each->d_name);
        if (is_entry_name(each->d_name))
            consider(cache, &entry, &found);
    }
    closedir(directory);
}

/* ---- Writing. ---- */

/* No other job's checkpoint is removed to make room, since it may be the only one of its steps. */
static gw_status check_room(const gw_cache *cache, const gw_local_checkpoint *local,
                            gw_error *error) {
    struct statvfs disk;
    gw_local_list list;
    gw_path store = store_path(cache);
    gw_local_store_list(cache, &list);
    if (statvfs(store.text, &disk) != 0)
        return gw_fail_on_path(error, "measure", store.text);
    uint64_t limit = cache->limit_bytes ? cache->limit_bytes : disk.f_blocks * disk.f_frsize / 2;
    uint64_t free_bytes = disk.f_bavail * disk.f_frsize, taken = 0;
    for (size_t i = 0; i < list.count; i++)
        taken += list.items[i].bytes;
    uint64_t room = GW_MIN(free_bytes, limit - GW_MIN(taken, limit));
    if (local->bytes <= room || (disk.f_blocks == 0 && !cache->limit_bytes))
        return GW_OK;
    return gw_fail(
        error, GW_EXHAUSTED,
        "it takes %s, and %.150s has room for %s (%s is free, and it holds %s of at most "
        "%s)",
        gw_bytes_text((double)local->bytes).text, store.text, gw_bytes_text((double)room).text,
        gw_bytes_text((double)free_bytes).text, gw_bytes_text((double)taken).text,
        gw_bytes_text((double)limit).text);
}

static gw_status write_file(const char *path, gw_piece content, const atomic_bool *is_cancelled,
                            gw_error *error) {
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0)
        return gw_fail_on_path(error, "create", path);
    gw_status status = GW_OK;
    for (size_t done = 0; done < content.size && status == GW_OK;) {
        ssize_t written =
            write(file, content.bytes + done, GW_MIN(content.size - done, WRITE_BYTES));
        if (written < 0 && errno != EINTR)
            status = gw_fail_on_path(error, "write", path);
        else if (*is_cancelled)
            status = gw_fail(error, GW_FAILED, "it is no longer needed");
        done += (size_t)GW_MAX(written, 0);
    }
    if (close(file) != 0 && status == GW_OK)
        return gw_fail_on_path(error, "write", path);
    return status;
}

static gw_piece piece_of(const char *text) {
    return (gw_piece){(const uint8_t *)text, strlen(text)};
}

static gw_status write_position(const char *entry, const gw_local_checkpoint *local,
                                const atomic_bool *is_cancelled, gw_error *error) {
    char text[320];
    snprintf(text, sizeof text,
             "{\"format\": %d, \"job_id\": \"%016" PRIx64 "\", \"step\": %" PRIu64
             ", \"chain\": \"%016" PRIx64 "\", \"generation\": %" PRIu64
             ", \"process_id\": \"%016" PRIx64 "\", \"bytes\": %" PRIu64 "}\n",
             FORMAT_VERSION, local->job_id, local->step, local->chain, local->generation,
             local->process_id, local->bytes);
    return write_file(path_in(entry, POSITION_FILE).text, piece_of(text), is_cancelled, error);
}

/* The metadata appears last and all at once, so a checkpoint that has it was written to the end. */
static gw_status write_checkpoint(const char *directory, gw_checkpoint checkpoint,
                                  const gw_memory_file *files, size_t count,
                                  const atomic_bool *is_cancelled, gw_error *error) {
    gw_sha256_text digests[GW_CHECKPOINT_FILE_LIMIT];
    if (mkdir(directory, S_IRWXU) != 0)
        return gw_fail_on_path(error, "create the directory", directory);
    gw_path templates = path_in(directory, GW_TEMPLATES_DIRECTORY);
    for (size_t i = 0; i < count; i++) {
        if (gw_checkpoint_base_name(files[i].path) != files[i].path &&
            mkdir(templates.text, S_IRWXU) != 0 && errno != EEXIST)
            return gw_fail_on_path(error, "create the directory", templates.text);
        GW_TRY(write_file(path_in(directory, files[i].path).text, files[i].content, is_cancelled,
                          error));
        GW_TRY(gw_sha256_text_of(files[i].content, &digests[i], error));
        checkpoint.files[checkpoint.file_count++] =
            (gw_checkpoint_file){files[i].path, digests[i].text, files[i].content.size};
    }
    gw_path staged = path_in(directory, "." GW_CHECKPOINT_FILE);
    char *metadata = gw_checkpoint_format(&checkpoint, error);
    gw_status status =
        metadata ? write_file(staged.text, piece_of(metadata), is_cancelled, error) : GW_EXHAUSTED;
    free(metadata);
    if (status == GW_OK && rename(staged.text, path_in(directory, GW_CHECKPOINT_FILE).text) != 0)
        return gw_fail_on_path(error, "rename", staged.text);
    return status;
}

static gw_status sync_path(const char *path, const atomic_bool *is_cancelled, gw_error *error) {
    if (*is_cancelled)
        return gw_fail(error, GW_FAILED, "it is no longer needed");
    int file = open(path, O_RDONLY | O_CLOEXEC);
    gw_status status = file >= 0 && fsync(file) == 0 ? GW_OK : gw_fail_on_path(error, "sync", path);
    if (file >= 0)
        close(file);
    return status;
}

/* Syncing comes last, so that a kill during it leaves a usable checkpoint. If the machine stops
 * instead, the digests show whether it is one. */
static gw_status fill_entry(const gw_cache *cache, const gw_local_checkpoint *local,
                            gw_checkpoint checkpoint, const gw_memory_file *files, size_t count,
                            const atomic_bool *is_cancelled, gw_error *error) {
    gw_path entry = entry_path(cache, local), directory = gw_local_store_path(cache, local);
    checkpoint.step = local->step;
    GW_TRY(write_position(entry.text, local, is_cancelled, error));
    GW_TRY(write_checkpoint(directory.text, checkpoint, files, count, is_cancelled, error));
    for (size_t i = 0; i < count; i++)
        GW_TRY(sync_path(path_in(directory.text, files[i].path).text, is_cancelled, error));
    gw_path templates = path_in(directory.text, GW_TEMPLATES_DIRECTORY);
    if (gw_path_exists(templates.text))
        GW_TRY(sync_path(templates.text, is_cancelled, error));
    const gw_path rest[] = {path_in(directory.text, GW_CHECKPOINT_FILE),
                            directory,
                            path_in(entry.text, POSITION_FILE),
                            entry,
                            store_path(cache),
                            cache->directory};
    for (size_t i = 0; i < GW_COUNT(rest); i++)
        GW_TRY(sync_path(rest[i].text, is_cancelled, error));
    return GW_OK;
}

gw_status gw_local_store_write(const gw_cache *cache, const gw_local_checkpoint *local,
                               const gw_checkpoint *identity, const gw_memory_file *files,
                               size_t count, const atomic_bool *is_cancelled, gw_error *error) {
    gw_path store, entry = entry_path(cache, local);
    GW_TRY(gw_path_join(&store, cache->directory.text, STORE_DIRECTORY, error));
    GW_TRY(gw_directory_create_private(store.text, error));
    GW_TRY(check_is_ours(&store, error));
    gw_local_store_remove(cache, local); /* this process's, of the same step before a rollback */
    GW_TRY(check_room(cache, local, error));
    if (mkdir(entry.text, S_IRWXU) != 0)
        return gw_fail_on_path(error, "create the directory", entry.text);
    gw_status status = fill_entry(cache, local, *identity, files, count, is_cancelled, error);
    if (status != GW_OK)
        gw_local_store_remove(cache, local);
    return status;
}

/* ---- Reading. ---- */

struct gw_local_files {
    gw_checkpoint checkpoint;
    gw_mapped_file mapped[GW_CHECKPOINT_FILE_LIMIT];
};

static gw_status map_files(gw_local_files *files, const char *directory, uint64_t step,
                           gw_error *error) {
    gw_checkpoint *checkpoint = &files->checkpoint;
    if (gw_checkpoint_read(checkpoint, directory, NULL, error) != GW_OK)
        return error->status = checkpoint->may_be_sound ? GW_FAILED : error->status;
    if (checkpoint->step != step)
        return gw_fail(error, GW_INVALID, "it is the checkpoint of another step");
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        gw_mapped_file *mapped = &files->mapped[i];
        gw_path path = path_in(directory, checkpoint->files[i].name);
        if (gw_file_map(mapped, path.text, error) != GW_OK)
            return error->status = gw_path_exists(path.text) ? GW_FAILED : GW_INVALID;
        GW_TRY(gw_checkpoint_check_file(&checkpoint->files[i],
                                        (gw_piece){mapped->bytes, mapped->size}, error));
    }
    return GW_OK;
}

gw_status gw_local_store_read(const gw_cache *cache, const gw_local_checkpoint *local,
                              gw_local_files **out, gw_error *error) {
    gw_local_files *files;
    GW_TRY(GW_NEW(files, 1, error));
    gw_status status = map_files(files, gw_local_store_path(cache, local).text, local->step, error);
    if (status == GW_OK)
        *out = files;
    else
        gw_local_files_close(files);
    return status;
}

gw_piece gw_local_files_find(const gw_local_files *files, const char *name) {
    for (size_t i = 0; i < files->checkpoint.file_count; i++)
        if (strcmp(files->checkpoint.files[i].name, name) == 0)
            return (gw_piece){files->mapped[i].bytes, files->mapped[i].size};
    return (gw_piece){0};
}

void gw_local_files_close(gw_local_files *files) {
    if (!files)
        return;
    for (size_t i = 0; i < GW_COUNT(files->mapped); i++)
        gw_file_unmap(&files->mapped[i]);
    gw_checkpoint_free(&files->checkpoint);
    free(files);
}
