#include "server/coordinator/storage/job_logs.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/numbers.h"
#include "common/base/text.h"

#define FORMAT_VERSION 1
#define FILE_LIMIT_BYTES GW_MIB /* two are read into memory at once */
#define TIME_STEP_S 1e-5

static const char *const suffixes[] = {"old", "jsonl"};

static gw_path path_of(const gw_job_logs *logs, const char *job_name, size_t age) {
    char name[GW_NAME_BYTES + 8];
    gw_path path = {""};
    gw_error unused;
    gw_format(name, sizeof name, "%s.%s", job_name, suffixes[age]);
    gw_path_join(&path, logs->directory.text, name, &unused);
    return path;
}

gw_status gw_job_logs_open(gw_job_logs *logs, const char *state_directory, gw_error *error) {
    GW_TRY(gw_path_absolute(&logs->directory, state_directory, "logs", error));
    return gw_directory_create(logs->directory.text, error);
}

static json_t *object_of(const Gw__LogLine *line) {
    json_t *object = json_pack("{s:f, s:i, s:s}", "time", line->time, "level", (int)line->level,
                               "text", line->text);
    if (line->step && isfinite(line->loss))
        json_object_update_new(
            object, json_pack("{s:I, s:f}", "step", (json_int_t)line->step, "loss", line->loss));
    return object;
}

void gw_job_logs_stamp(gw_job_logs *logs, Gw__LogLine *line) {
    line->time = logs->last_time = GW_MAX(line->time, logs->last_time + TIME_STEP_S);
}

/* Each line begins with its newline, so that one which was torn does not spoil the next. */
void gw_job_logs_add(const gw_job_logs *logs, const char *job_name, const Gw__LogLine *line) {
    gw_path path = path_of(logs, job_name, 1);
    struct stat facts = {0};
    if (stat(path.text, &facts) == 0 && (uint64_t)facts.st_size >= FILE_LIMIT_BYTES &&
        rename(path.text, path_of(logs, job_name, 0).text) == 0)
        facts.st_size = 0;
    json_t *object = object_of(line);
    FILE *file = object ? fopen(path.text, "ae") : NULL;
    if (file && facts.st_size == 0)
        fprintf(file, "{\"format\": %d}", FORMAT_VERSION);
    if (file) {
        fputc('\n', file);
        json_dumpf(object, file, 0);
        fclose(file);
    }
    json_decref(object);
}

static Gw__LogLine line_of(const json_t *object) {
    Gw__LogLine line = GW__LOG_LINE__INIT;
    line.time = json_number_value(json_object_get(object, "time"));
    line.level = (Gw__LogLevel)json_integer_value(json_object_get(object, "level"));
    line.text = (char *)json_string_value(json_object_get(object, "text"));
    line.step = (uint64_t)json_integer_value(json_object_get(object, "step"));
    line.loss = json_number_value(json_object_get(object, "loss"));
    return line;
}

/* Without parsing the line, since `watch` asks for the last few again and again. */
static bool is_too_early(const char *text, double after) {
    static const char beginning[] = "{\"time\": ";
    return strncmp(text, beginning, strlen(beginning)) == 0 &&
           strtod(text + strlen(beginning), NULL) <= after;
}

gw_status gw_job_logs_read(const gw_job_logs *logs, const char *job_name, double after,
                           void (*visit)(void *context, const Gw__LogLine *), void *context,
                           gw_error *error) {
    gw_status status = GW_OK;
    char *text = NULL;
    size_t capacity = 0;
    for (size_t age = 0; age < GW_COUNT(suffixes) && status == GW_OK; age++) {
        FILE *file = fopen(path_of(logs, job_name, age).text, "re");
        while (file && status == GW_OK && getline(&text, &capacity, file) > 0) {
            if (is_too_early(text, after))
                continue;
            json_t *object = json_loads(text, 0, NULL);
            Gw__LogLine line = line_of(object);
            if (json_integer_value(json_object_get(object, "format")) > FORMAT_VERSION)
                status =
                    gw_fail(error, GW_INVALID, "the log of %s is from a later Gradwire", job_name);
            else if (line.text && line.time > after)
                visit(context, &line);
            json_decref(object);
        }
        if (file)
            fclose(file);
    }
    free(text);
    return status;
}

void gw_job_logs_remove(const gw_job_logs *logs, const char *job_name) {
    for (size_t age = 0; age < GW_COUNT(suffixes); age++)
        unlink(path_of(logs, job_name, age).text);
}
