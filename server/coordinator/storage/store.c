#include "server/coordinator/storage/store.h"

#include <errno.h>
#include <sqlite3.h>
#include <string.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/privacy.h"
#include "common/base/reader.h"
#include "common/base/text.h"
#include "server/coordinator/storage/reserve.h"

/* The database's user_version. Format 2 has the same tables, but its records have no descriptions,
 * and a coordinator that reads only format 2 would drop them. */
enum {
    OLDEST_FORMAT = 2,
    FORMAT_VERSION = 3
};

#define BUSY_TIMEOUT_MS 1000

static const char schema[] =
    "CREATE TABLE jobs ("
    "  name TEXT PRIMARY KEY,"
    "  generation INTEGER NOT NULL," /* never falls, even for a new job */
    "  status BLOB NOT NULL,"        /* a gradwire.v1.JobStatus */
    "  record BLOB,"                 /* the rest of its gradwire.v1.JobRecord */
    "  submitted REAL);"             /* its place in the queue */
    "CREATE TABLE deleted (generation INTEGER NOT NULL);" /* one row: the highest of those jobs */
    "INSERT INTO deleted VALUES (0);"
    "CREATE TRIGGER keep_generation AFTER DELETE ON jobs BEGIN"
    "  UPDATE deleted SET generation = max(generation, old.generation); END;";

struct gw_store {
    int lock;
    gw_path path, reserve;
    sqlite3 *database; /* NULL after a fault that a new connection may mend */
    uint64_t version;
    bool is_set_up;
    bool is_exclusive; /* for lack of room for the index that it would share with readers */
};

/* SQLite reports a quota, and a failure to create or to sync a file, as other errors. */
static gw_status database_fault(gw_store *store, gw_error *error) {
    int code = sqlite3_errcode(store->database);
    int cause =
        code == SQLITE_IOERR || code == SQLITE_CANTOPEN ? sqlite3_system_errno(store->database) : 0;
    gw_status status = GW_INVALID;
    if (code == SQLITE_FULL || code == SQLITE_NOMEM || cause == ENOSPC || cause == EDQUOT ||
        sqlite3_extended_errcode(store->database) == SQLITE_IOERR_SHMSIZE)
        status = GW_EXHAUSTED;
    else if (code == SQLITE_BUSY || code == SQLITE_PROTOCOL)
        status = GW_TIMEOUT;
    else if (code == SQLITE_IOERR || gw_errno_may_pass(cause))
        status = GW_FAILED;
    gw_error_set(error, status, "%s: %s", store->path.text, sqlite3_errmsg(store->database));
    if (cause)
        gw_append(error->message, sizeof error->message, " (%s)", strerror(cause));
    return status;
}

static gw_status execute(gw_store *store, const char *sql, gw_error *error) {
    if (sqlite3_exec(store->database, sql, NULL, NULL, NULL) != SQLITE_OK)
        return database_fault(store, error);
    return GW_OK;
}

static gw_status prepare(gw_store *store, const char *sql, sqlite3_stmt **statement,
                         gw_error *error) {
    if (sqlite3_prepare_v2(store->database, sql, -1, statement, NULL) != SQLITE_OK)
        return database_fault(store, error);
    return GW_OK;
}

static gw_status finish(gw_store *store, sqlite3_stmt *statement, gw_error *error) {
    return sqlite3_finalize(statement) == SQLITE_OK ? GW_OK : database_fault(store, error);
}

static gw_status read_number(gw_store *store, const char *sql, uint64_t *number, gw_error *error) {
    sqlite3_stmt *query;
    GW_TRY(prepare(store, sql, &query, error));
    *number = sqlite3_step(query) == SQLITE_ROW ? (uint64_t)sqlite3_column_int64(query, 0) : 0;
    return finish(store, query, error);
}

static void disconnect(gw_store *store) {
    sqlite3_close(store->database);
    store->database = NULL;
    store->is_set_up = false;
}

/* This writes nothing to the database, so that one of an unknown format is left as it is. */
static gw_status try_to_connect(gw_store *store, gw_error *error) {
    if (sqlite3_open_v2(store->path.text, &store->database, SQLITE_OPEN_READWRITE, NULL))
        return database_fault(store, error);
    sqlite3_busy_timeout(store->database, BUSY_TIMEOUT_MS);
    if (store->is_exclusive)
        GW_TRY(execute(store, "PRAGMA locking_mode = EXCLUSIVE", error));
    GW_TRY(read_number(store, "PRAGMA user_version", &store->version, error));
    if (store->version > FORMAT_VERSION)
        return gw_fail(error, GW_INVALID, "%s has format %d, from a later Gradwire; this reads %d",
                       store->path.text, (int)store->version, FORMAT_VERSION);
    if (store->version > 0 && store->version < OLDEST_FORMAT)
        return gw_fail(error, GW_INVALID,
                       "%s has format %d, and this Gradwire reads only formats %d to %d: move the "
                       "file away, or use another --state directory",
                       store->path.text, (int)store->version, OLDEST_FORMAT, FORMAT_VERSION);
    return GW_OK;
}

static gw_status connect_database(gw_store *store, gw_error *error) {
    for (store->is_exclusive = false;;) {
        gw_status status = try_to_connect(store, error);
        if (status == GW_OK)
            return GW_OK;
        disconnect(store);
        if (status != GW_EXHAUSTED || store->is_exclusive)
            return status;
        store->is_exclusive = !gw_reserve_file_draw(store->reserve.text);
    }
}

/* With a write-ahead log, readers hold up no commit, and a commit is one sync. EXTRA also syncs the
 * directory where SQLite has to fall back on a rollback journal. */
static gw_status set_up(gw_store *store, gw_error *error) {
    char sql[1024];
    GW_TRY(execute(store,
                   "PRAGMA synchronous = EXTRA; PRAGMA journal_mode = WAL; "
                   "PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152",
                   error));
    gw_format(sql, sizeof sql, "BEGIN IMMEDIATE; %s PRAGMA user_version = %d; COMMIT;",
              store->version ? "" : schema, FORMAT_VERSION);
    if (store->version < FORMAT_VERSION)
        GW_TRY(execute(store, sql, error));
    store->version = FORMAT_VERSION;
    store->is_set_up = true;
    return GW_OK;
}

static gw_status open_database(gw_store *store, const char *directory, gw_error *error) {
    GW_TRY(gw_directory_create(directory, error));
    GW_TRY(gw_directory_lock(directory, &store->lock, error));
    GW_TRY(gw_path_absolute(&store->path, directory, "coordinator.db", error));
    GW_TRY(gw_path_absolute(&store->reserve, directory, GW_RESERVE_FILE, error));
    GW_TRY(gw_file_create_private(store->path.text, error));
    GW_TRY(connect_database(store, error));
    gw_path parent; /* which holds a new directory's name, and need not be ours to read */
    if (store->version == 0 && gw_path_join(&parent, directory, "..", error) == GW_OK)
        gw_directory_sync(parent.text, error);
    gw_status status = gw_store_write(store, &(gw_effects){0}, error);
    if (status == GW_OK || store->version == 0)
        return status;
    return store->database ? GW_OK : connect_database(store, error); /* it can be read meanwhile */
}

gw_status gw_store_open(const char *directory, gw_store **store, gw_error *error) {
    GW_TRY(GW_NEW(*store, 1, error));
    (*store)->lock = -1;
    gw_status status = open_database(*store, directory, error);
    if (status != GW_OK) {
        gw_store_close(*store);
        *store = NULL;
    }
    return status;
}

void gw_store_close(gw_store *store) {
    if (!store)
        return;
    sqlite3_close(store->database);
    if (store->lock >= 0)
        close(store->lock);
    free(store);
}

gw_status gw_store_generation(gw_store *store, uint64_t *generation, gw_error *error) {
    return read_number(store,
                       "SELECT max(generation) FROM (SELECT generation FROM jobs UNION ALL SELECT "
                       "generation FROM deleted)",
                       generation, error);
}

static void *column(sqlite3_stmt *query, int index, const ProtobufCMessageDescriptor *type) {
    const uint8_t *bytes = sqlite3_column_blob(query, index);
    return protobuf_c_message_unpack(type, NULL, (size_t)sqlite3_column_bytes(query, index), bytes);
}

gw_status gw_store_each_job(gw_store *store,
                            gw_status (*visit)(void *context, const Gw__JobRecord *, gw_error *),
                            void *context, gw_error *error) {
    sqlite3_stmt *query;
    GW_TRY(
        prepare(store, "SELECT status, record FROM jobs ORDER BY submitted, rowid", &query, error));
    gw_status status = GW_OK;
    while (status == GW_OK && sqlite3_step(query) == SQLITE_ROW) {
        Gw__JobStatus *job = column(query, 0, &gw__job_status__descriptor);
        Gw__JobRecord *rest = column(query, 1, &gw__job_record__descriptor);
        if (job && rest) {
            Gw__JobRecord whole = *rest;
            whole.status = job;
            status = visit(context, &whole, error);
        } else {
            status = gw_fail(error, GW_INVALID, "%s holds a damaged job", store->path.text);
        }
        gw_wire_free(job);
        gw_wire_free(rest);
    }
    gw_status finished = finish(store, query, error);
    return status ? status : finished;
}

static gw_status bind_message(sqlite3_stmt *statement, int index, const ProtobufCMessage *message,
                              gw_error *error) {
    uint8_t *bytes;
    GW_TRY(GW_NEW(bytes, protobuf_c_message_get_packed_size(message), error));
    sqlite3_bind_blob64(statement, index, bytes, protobuf_c_message_pack(message, bytes), free);
    return GW_OK;
}

static gw_status put(gw_store *store, Gw__JobRecord record, gw_error *error) {
    const Gw__JobStatus *job = record.status;
    sqlite3_stmt *insert;
    GW_TRY(prepare(
        store,
        "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (name) "
        "DO UPDATE SET generation = max(generation, ?2), status = ?3, record = ?4, submitted = ?5",
        &insert, error));
    record.status = NULL;
    sqlite3_bind_text(insert, 1, job->name, -1, SQLITE_STATIC);
    sqlite3_bind_int64(insert, 2, (sqlite3_int64)record.generation);
    sqlite3_bind_double(insert, 5, job->submitted_time);
    bool is_bound = bind_message(insert, 3, &job->base, error) == GW_OK &&
                    bind_message(insert, 4, &record.base, error) == GW_OK;
    if (is_bound)
        sqlite3_step(insert);
    gw_status status = finish(store, insert, error);
    return is_bound ? status : GW_EXHAUSTED;
}

static gw_status put_packed(gw_store *store, gw_piece packed, gw_error *error) {
    Gw__JobRecord *record = gw__job_record__unpack(NULL, packed.size, packed.bytes);
    gw_status status =
        record ? put(store, *record, error) : gw_fail(error, GW_EXHAUSTED, "out of memory");
    gw_wire_free(record);
    return status;
}

static gw_status delete_job(gw_store *store, const char *name, gw_error *error) {
    sqlite3_stmt *removal;
    GW_TRY(prepare(store, "DELETE FROM jobs WHERE name = ?1", &removal, error));
    sqlite3_bind_text(removal, 1, name, -1, SQLITE_STATIC);
    sqlite3_step(removal);
    return finish(store, removal, error);
}

static gw_status try_to_write(gw_store *store, const gw_effects *changes, gw_error *error) {
    if (!store->database)
        GW_TRY(connect_database(store, error));
    if (!store->is_set_up)
        GW_TRY(set_up(store, error));
    if (changes->count == 0)
        return GW_OK;
    GW_TRY(execute(store, "BEGIN IMMEDIATE", error));
    for (const gw_effect *each = changes->items; each < changes->items + changes->count; each++) {
        gw_piece bytes = {gw_effect_bytes(changes, each), each->size};
        GW_TRY(each->kind == GW_EFFECT_STORE ? put_packed(store, bytes, error)
                                             : delete_job(store, (const char *)bytes.bytes, error));
    }
    return execute(store, "COMMIT", error);
}

/* On a full disk a checkpoint comes first, since it lets the log's room be used again. */
gw_status gw_store_write(gw_store *store, const gw_effects *changes, gw_error *error) {
    gw_status status;
    for (bool is_first = true; (status = try_to_write(store, changes, error)); is_first = false) {
        if (!store->database)
            return status;
        sqlite3_exec(store->database, "ROLLBACK", NULL, NULL, NULL);
        if (status != GW_EXHAUSTED && status != GW_TIMEOUT)
            disconnect(store);
        if (status != GW_EXHAUSTED || (!is_first && !gw_reserve_file_draw(store->reserve.text)))
            return status;
        sqlite3_wal_checkpoint(store->database, NULL);
    }
    gw_reserve_file_fill(store->reserve.text);
    return GW_OK;
}
