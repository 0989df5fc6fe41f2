#include "common/settings/job_file.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "common/base/numbers.h"
#include "common/settings/keys.h"

#define FILE_LIMIT_BYTES (64 * GW_KIB)
#define NESTING_LIMIT 16

typedef struct job_file {
    const char *path;
    gw_path directory;
    yaml_document_t document;
    gw_settings *settings;
    gw_error *error;
} job_file;

static gw_path place(const job_file *file, yaml_mark_t mark) {
    gw_path out;
    gw_format(out.text, sizeof out.text, "%s:%zu", file->path, mark.line + 1);
    return out;
}

static const char *scalar_text(const yaml_node_t *node) {
    const char *text = (const char *)node->data.scalar.value;
    bool is_null = node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
                   (strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
    return is_null ? "" : text;
}

static gw_status read_value(job_file *file, const char *name, const yaml_node_t *value,
                            const char *origin) {
    gw_error *error = file->error;
    if (gw_key_is_section(name)) {
        if (value->type == YAML_SCALAR_NODE && !scalar_text(value)[0])
            return GW_OK; /* a section whose every line is commented out */
        return gw_fail(error, GW_INVALID, "%s: %s is a section: indent its keys below it", origin,
                       name);
    }
    if (!gw_key_find(name)) {
        gw_key_unknown(name, error);
        return gw_fail_within(error, "%s", origin);
    }
    if (value->type != YAML_SCALAR_NODE ||
        strlen((const char *)value->data.scalar.value) != value->data.scalar.length)
        return gw_fail(error, GW_INVALID, "%s: %s takes a single value", origin, name);
    const char *earlier = gw_settings_origin(file->settings, name);
    if (earlier)
        return gw_fail(error, GW_INVALID, "%s: %s is given twice, first at %s", origin, name,
                       earlier);
    return gw_settings_set(file->settings, name, scalar_text(value), origin, file->directory.text,
                           error);
}

/* Recurses once at most, since a name with a dot is never a section. */
// NOLINTNEXTLINE(misc-no-recursion)
static gw_status read_mapping(job_file *file, const yaml_node_t *mapping, const char *section) {
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         pair < mapping->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(&file->document, pair->key);
        const yaml_node_t *value = yaml_document_get_node(&file->document, pair->value);
        gw_path origin = place(file, key->start_mark);
        if (key->type != YAML_SCALAR_NODE)
            return gw_fail(file->error, GW_INVALID, "%s: a key must be a word", origin.text);
        char name[128];
        gw_format(name, sizeof name, "%s%s%s", section, section[0] ? "." : "",
                  (const char *)key->data.scalar.value);
        if (value->type == YAML_MAPPING_NODE && gw_key_is_section(name))
            GW_TRY(read_mapping(file, value, name));
        else
            GW_TRY(read_value(file, name, value, origin.text));
    }
    return GW_OK;
}

static gw_status load(job_file *file, yaml_parser_t *parser) {
    if (yaml_parser_load(parser, &file->document))
        return GW_OK;
    if (parser->error == YAML_READER_ERROR)
        return gw_fail(file->error, GW_INVALID, "%s is not UTF-8 text: %s at byte %zu", file->path,
                       parser->problem, parser->problem_offset);
    const char *problem = parser->problem ? parser->problem : "out of memory";
    bool tab =
        strstr(problem, "tab") || (parser->buffer.pointer && *parser->buffer.pointer == '\t');
    return gw_fail(file->error, GW_INVALID, "%s: this is not valid YAML: %s%s",
                   place(file, parser->problem_mark).text, problem,
                   tab ? " (indent with spaces, not tabs)" : "");
}

static gw_status read_document(job_file *file, bool first) {
    const yaml_node_t *root = yaml_document_get_root_node(&file->document);
    bool empty = !root || (root->type == YAML_SCALAR_NODE && !scalar_text(root)[0]);
    if (empty)
        return first ? gw_fail(file->error, GW_INVALID, "%s is empty", file->path) : GW_OK;
    if (!first || root->type != YAML_MAPPING_NODE)
        return gw_fail(file->error, GW_INVALID,
                       "%s: a job file is one document of `key: value` lines",
                       place(file, root->start_mark).text);
    return read_mapping(file, root, "");
}

static void name_after_file(const char *path, gw_settings *settings) {
    const char *slash = strrchr(path, '/'), *base = slash ? slash + 1 : path;
    const char *dot = strrchr(base, '.');
    char name[2 * GW_NAME_BYTES];
    gw_format(name, sizeof name, "%.*s", (int)(dot ? (size_t)(dot - base) : strlen(base)), base);
    for (char *at = name; *at; at++) /* "my job.yaml" is my-job */
        if (!isalnum((unsigned char)*at) && !strchr("._", *at))
            *at = '-';
    gw_error unfit; /* then the job is told that it needs a name */
    name[GW_NAME_BYTES - 1] = 0;
    gw_settings_set(settings, "name", name + strspn(name, "._-"), path, ".", &unfit);
}

/* Text that was copied from a page or a word processor has characters that only look right. They
 * may belong in a path, so they are only pointed at, and only once something has failed. */
static void point_at_lookalike(const uint8_t *bytes, size_t size, gw_error *error) {
    static const char *const lookalikes[][2] = {
        {"\u00a0", "a no-break space"},  {"\u202f", "a no-break space"},
        {"\u3000", "a wide space"},      {"\u200b", "a zero-width space"},
        {"\u2018", "a curly quote"},     {"\u201c", "a curly quote"},
        {"\u2212", "a typeset minus"},   {"\u2013", "a typeset dash"},
        {"\uff1a", "a full-width colon"}};
    bool is_comment = false;
    for (size_t at = 0, line = 1; at < size; line += bytes[at++] == '\n') {
        is_comment = bytes[at] == '#' || (is_comment && bytes[at] != '\n');
        for (size_t i = 0; !is_comment && i < GW_COUNT(lookalikes); i++) {
            size_t length = strlen(lookalikes[i][0]);
            if (length > size - at || memcmp(bytes + at, lookalikes[i][0], length) != 0)
                continue;
            gw_append(error->message, sizeof error->message,
                      " (line %zu has %s: type it again as plain text)", line, lookalikes[i][1]);
            return;
        }
    }
}

static gw_status open_parser(const job_file *file, const uint8_t *bytes, size_t size,
                             yaml_parser_t *parser) {
    if (!yaml_parser_initialize(parser))
        return gw_fail(file->error, GW_EXHAUSTED, "out of memory: could not read %s", file->path);
    yaml_parser_set_input_string(parser, size ? bytes : (const uint8_t *)"", size);
    return GW_OK;
}

/* The library's time grows with the square of the depth, so this comes before a document is loaded.
 * Loading reports the other faults. */
static gw_status check_nesting(const job_file *file, const uint8_t *bytes, size_t size) {
    yaml_parser_t parser;
    GW_TRY(open_parser(file, bytes, size, &parser));
    yaml_mark_t mark = {0};
    int depth = 0;
    for (yaml_event_t event; depth <= NESTING_LIMIT && yaml_parser_parse(&parser, &event);) {
        yaml_event_type_t type = event.type;
        mark = event.start_mark;
        yaml_event_delete(&event);
        if (type == YAML_STREAM_END_EVENT)
            break;
        depth += type == YAML_SEQUENCE_START_EVENT || type == YAML_MAPPING_START_EVENT;
        depth -= type == YAML_SEQUENCE_END_EVENT || type == YAML_MAPPING_END_EVENT;
    }
    yaml_parser_delete(&parser);
    if (depth <= NESTING_LIMIT)
        return GW_OK;
    return gw_fail(file->error, GW_INVALID,
                   "%s: the nesting is too deep: the limit is %d levels, and a job needs 2",
                   place(file, mark).text, NESTING_LIMIT);
}

gw_status gw_job_file_parse(const uint8_t *bytes, size_t size, const char *path,
                            gw_settings *settings, gw_error *error) {
    if (size > FILE_LIMIT_BYTES)
        return gw_fail(error, GW_INVALID, "%s is too large for a job file, which is at most %s",
                       path, gw_bytes_text(FILE_LIMIT_BYTES).text);
    job_file file = {.path = path, .settings = settings, .error = error};
    gw_path_parent(&file.directory, path);
    yaml_parser_t parser;
    GW_TRY(check_nesting(&file, bytes, size));
    GW_TRY(open_parser(&file, bytes, size, &parser));
    gw_status status = GW_OK;
    for (bool first = true, more = true; more && status == GW_OK; first = false) {
        status = load(&file, &parser);
        if (status != GW_OK)
            break;
        more = yaml_document_get_root_node(&file.document) != NULL;
        status = read_document(&file, first);
        yaml_document_delete(&file.document);
    }
    yaml_parser_delete(&parser);
    if (status != GW_OK)
        point_at_lookalike(bytes, size, error);
    if (status == GW_OK && !gw_settings_origin(settings, "name"))
        name_after_file(path, settings);
    return status;
}

gw_status gw_job_file_read(const char *path, gw_settings *settings, gw_error *error) {
    gw_mapped_file file;
    GW_TRY(gw_file_map(&file, path, error));
    gw_status status = gw_job_file_parse(file.bytes, file.size, path, settings, error);
    gw_file_unmap(&file);
    return status;
}
