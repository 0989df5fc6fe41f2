#include "server/coordinator/store.h"

#include <sqlite3.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/memory.h"

/* Kept in the database's user_version. A later format must migrate from this one. */
#define FORMAT_VERSION 1

static const char schema[] = "BEGIN;"
                             "CREATE TABLE jobs ("
                             "  name TEXT PRIMARY KEY,"
                             "  generation INTEGER NOT NULL," /* never falls, even for a new job */
                             "  status BLOB NOT NULL);"       /* a gradwire.v1.JobStatus */
                             "PRAGMA user_version = 1;"
                             "COMMIT;";

struct gw_store {
    int lock;
    gw_path path;
    sqlite3 *database;
};

static gw_status database_fault(gw_store *store, gw_error *error) {
    gw_status status = sqlite3_errcode(store->database) == SQLITE_FULL ? GW_EXHAUSTED : GW_INVALID;
    return gw_fail(error, status, "%s: %s", store->path.text, sqlite3_errmsg(store->database));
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

static gw_status open_database(gw_store *store, const char *directory, gw_error *error) {
    GW_TRY(gw_directory_create(directory, error));
    GW_TRY(gw_directory_lock(directory, &store->lock, error));
    GW_TRY(gw_path_absolute(&store->path, directory, "coordinator.db", error));
    if (sqlite3_open(store->path.text, &store->database) != SQLITE_OK)
        return database_fault(store, error);
    uint64_t version;
    GW_TRY(read_number(store, "PRAGMA user_version", &version, error));
    if (version > FORMAT_VERSION)
        return gw_fail(error, GW_INVALID, "%s has format %d, from a later Gradwire; this reads %d",
                       store->path.text, (int)version, FORMAT_VERSION);
    if (version == 0 && sqlite3_exec(store->database, schema, NULL, NULL, NULL) != SQLITE_OK)
        return database_fault(store, error);
    return GW_OK;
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
    return read_number(store, "SELECT max(generation) FROM jobs", generation, error);
}

static Gw__JobStatus *unpack(gw_store *store, gw_piece packed, gw_error *error) {
    Gw__JobStatus *status = gw__job_status__unpack(NULL, packed.size, packed.bytes);
    if (!status)
        gw_error_set(error, GW_INVALID, "%s holds a damaged job", store->path.text);
    return status;
}

gw_status gw_store_each_job(gw_store *store,
                            gw_status (*visit)(void *context, const Gw__JobStatus *, gw_error *),
                            void *context, gw_error *error) {
    sqlite3_stmt *query;
    GW_TRY(prepare(store, "SELECT status FROM jobs ORDER BY rowid", &query, error));
    gw_status status = GW_OK;
    while (status == GW_OK && sqlite3_step(query) == SQLITE_ROW) {
        const uint8_t *bytes = sqlite3_column_blob(query, 0);
        Gw__JobStatus *job =
            unpack(store, (gw_piece){bytes, (size_t)sqlite3_column_bytes(query, 0)}, error);
        status = job ? visit(context, job, error) : GW_INVALID;
        gw_wire_free(job);
    }
    gw_status finished = finish(store, query, error);
    return status ? status : finished;
}

gw_status gw_store_put_job(gw_store *store, gw_piece packed, uint64_t generation, gw_error *error) {
    sqlite3_stmt *insert;
    GW_TRY(prepare(store,
                   "INSERT INTO jobs VALUES (?1, ?2, ?3) ON CONFLICT (name) "
                   "DO UPDATE SET generation = max(generation, ?2), status = ?3",
                   &insert, error));
    Gw__JobStatus *job = unpack(store, packed, error);
    if (job) {
        sqlite3_bind_text(insert, 1, job->name, -1, SQLITE_STATIC);
        sqlite3_bind_int64(insert, 2, (sqlite3_int64)generation);
        sqlite3_bind_blob(insert, 3, packed.bytes, (int)packed.size, SQLITE_STATIC);
        sqlite3_step(insert);
    }
    gw_status status = finish(store, insert, error);
    gw_wire_free(job);
    return job ? status : GW_INVALID;
}
