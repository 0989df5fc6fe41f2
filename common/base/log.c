#include "common/base/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/base/text.h"

enum {
    MESSAGE_BYTES = 1024
};

static pthread_mutex_t identity_mutex = PTHREAD_MUTEX_INITIALIZER;
static char log_identity[GW_NAME_BYTES] = "gradwire";
static gw_log_level log_lowest = GW_LOG_WARN;
static bool log_is_json;
static atomic_bool bar_is_shown;

void gw_log_configure(const char *identity, gw_log_level lowest) {
    gw_log_rename(identity);
    log_lowest = lowest;
}

void gw_log_rename(const char *identity) {
    pthread_mutex_lock(&identity_mutex);
    gw_format(log_identity, sizeof log_identity, "%s", identity);
    pthread_mutex_unlock(&identity_mutex);
}

void gw_log_use_json(bool is_json) {
    log_is_json = is_json;
}

bool gw_log_is_json(void) {
    return log_is_json;
}

void gw_log_set_bar_shown(bool is_shown) {
    bar_is_shown = is_shown;
}

static void write_text(gw_log_level level, struct timespec now, const char *message) {
    static const char *const names[] = {"INFO", "WARN", "ERROR"};
    struct tm parts;
    localtime_r(&now.tv_sec, &parts);
    fprintf(stderr, "%s%02d:%02d:%02d.%03ld %s %s %s\n", bar_is_shown ? "\r\033[K" : "",
            parts.tm_hour, parts.tm_min, parts.tm_sec, now.tv_nsec / 1000000, names[level],
            log_identity, message);
}

/* The text has been through gw_format, so only two characters need an escape. */
static char *put_string(char *out, const char *key, const char *text, size_t length) {
    out += sprintf(out, ", \"%s\": \"", key);
    for (const char *end = text + length; text < end; *out++ = *text++)
        if (*text == '"' || *text == '\\')
            *out++ = '\\';
    *out++ = '"';
    return out;
}

/* "job=NAME " and "step=N " leave the message. A "step N" that begins a sentence stays in it. */
static char *put_subject(char *out, const char **message) {
    const char *rest = *message;
    if (strncmp(rest, "job=", 4) != 0)
        return out;
    size_t length = strcspn(rest += 4, " ");
    out = put_string(out, "job", rest, length);
    *message = rest += length + (rest[length] == ' ');
    bool is_tag = strncmp(rest, "step=", 5) == 0;
    if (!is_tag && strncmp(rest, "step ", 5) != 0)
        return out;
    length = strspn(rest += 5, "0123456789");
    if (length == 0 || (length > 1 && rest[0] == '0'))
        return out;
    if (is_tag)
        *message = rest + length + (rest[length] == ' ');
    return out + sprintf(out, ", \"step\": %.*s", (int)length, rest);
}

/* Uses one write, since processes may share the file. */
static void write_json(gw_log_level level, struct timespec now, const char *message) {
    static const char *const names[] = {"info", "warn", "error"};
    char line[3 * MESSAGE_BYTES], *out = line;
    struct tm parts;
    out += strftime(out, 64, "{\"time\": \"%FT%T", gmtime_r(&now.tv_sec, &parts));
    out += sprintf(out, ".%03ldZ\", \"level\": \"%s\"", now.tv_nsec / 1000000, names[level]);
    out = put_string(out, "node", log_identity, strlen(log_identity));
    out = put_subject(out, &message);
    out = put_string(out, "message", message, strlen(message));
    out += sprintf(out, "}\n");
    fwrite(line, 1, (size_t)(out - line), stderr);
}

void gw_log(gw_log_level level, const char *format, ...) {
    if (level < log_lowest)
        return;
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    gw_format_list(message, sizeof message, format, arguments);
    va_end(arguments);

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    pthread_mutex_lock(&identity_mutex);
    (log_is_json ? write_json : write_text)(level, now, message);
    pthread_mutex_unlock(&identity_mutex);
}

void gw_log_remark(const char *message) {
    if (log_is_json)
        gw_log(GW_LOG_INFO, "%s", message);
    else
        fprintf(stderr, "%s\n", message);
}

void gw_log_fatal(const char *message) {
    if (log_is_json)
        gw_log(GW_LOG_ERROR, "%s", message);
    else
        fprintf(stderr, "gradwire: %s\n", message);
}
