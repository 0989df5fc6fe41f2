#include "common/trust/token.h"

#include <dirent.h>
#include <jansson.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/files.h"
#include "common/base/text.h"
#include "common/trust/authority.h"

#define DIRECTORY "tokens"
#define DIGITS "0123456789abcdef"

enum {
    FORMAT_VERSION = 1
};

typedef struct record {
    gw_sha256_text digest; /* of the secret */
    int64_t expires_s;
    bool is_revoked;
} record;

/* Copies that many digits, and passes the character after them. */
static bool take_digits(const char **text, size_t count, char end, char *out) {
    if (strspn(*text, DIGITS) != count || (*text)[count] != end)
        return false;
    gw_format(out, count + 1, "%s", *text);
    *text += count + 1;
    return true;
}

gw_status gw_token_parse(const char *text, gw_token *token, gw_error *error) {
    bool has_prefix = strncmp(text, GW_TOKEN_PREFIX, strlen(GW_TOKEN_PREFIX)) == 0;
    const char *rest = has_prefix ? text + strlen(GW_TOKEN_PREFIX) : "";
    if (take_digits(&rest, GW_TOKEN_ID_DIGITS, '.', token->id) &&
        take_digits(&rest, GW_TOKEN_SECRET_DIGITS, '.', token->secret) &&
        take_digits(&rest, sizeof token->pin.text - 1, '@', token->pin.text) &&
        gw_address_parse(rest, &token->coordinator, error) == GW_OK)
        return GW_OK;
    return gw_fail(error, GW_INVALID,
                   "the join token is malformed, or was cut short: it begins with " GW_TOKEN_PREFIX
                   " and ends with the coordinator's HOST:PORT");
}

gw_token_text gw_token_format(const gw_token *token) {
    gw_token_text out;
    gw_format(out.text, sizeof out.text, GW_TOKEN_PREFIX "%s.%s.%s@%s", token->id, token->secret,
              token->pin.text, gw_address_format(&token->coordinator).text);
    return out;
}

gw_token_text gw_token_bearer(const gw_token *token) {
    gw_token_text out;
    gw_format(out.text, sizeof out.text, "%s.%s", token->id, token->secret);
    return out;
}

gw_token gw_token_from_bearer(const char *bearer) {
    gw_token token = {0};
    bool is_whole = take_digits(&bearer, GW_TOKEN_ID_DIGITS, '.', token.id) &&
                    take_digits(&bearer, GW_TOKEN_SECRET_DIGITS, '\0', token.secret);
    return is_whole ? token : (gw_token){0};
}

static gw_status digest_of(const char *secret, gw_sha256_text *digest, gw_error *error) {
    return gw_sha256_text_of((gw_piece){(const uint8_t *)secret, strlen(secret)}, digest, error);
}

static gw_status path_of(const char *directory, const char *id, gw_path *path, gw_error *error) {
    GW_TRY(gw_path_join(path, directory, DIRECTORY, error));
    return gw_path_join(path, path->text, id, error);
}

/* The id may be a stranger's, and becomes part of a path. */
static bool read_record(const char *directory, const char *id, record *found) {
    gw_path path;
    gw_error unused;
    if (strlen(id) != GW_TOKEN_ID_DIGITS || strspn(id, DIGITS) != GW_TOKEN_ID_DIGITS ||
        path_of(directory, id, &path, &unused) != GW_OK)
        return false;
    json_t *document = json_load_file(path.text, 0, NULL);
    json_int_t expires_s = 0;
    const char *digest = "";
    int format = 0, is_revoked = 0;
    bool is_read = json_unpack(document, "{s:i, s:s, s:I, s:b}", "format", &format, "sha256",
                               &digest, "expires", &expires_s, "revoked", &is_revoked) == 0;
    *found = (record){.expires_s = expires_s, .is_revoked = is_revoked};
    gw_format(found->digest.text, sizeof found->digest.text, "%s", digest);
    json_decref(document);
    return is_read && format == FORMAT_VERSION;
}

static gw_status write_record(const char *directory, const char *id, const record *given,
                              gw_error *error) {
    gw_path path;
    char text[256];
    GW_TRY(path_of(directory, id, &path, error));
    gw_format(text, sizeof text,
              "{\"format\": %d, \"sha256\": \"%s\", \"expires\": %lld, \"revoked\": %s}",
              FORMAT_VERSION, given->digest.text, (long long)given->expires_s,
              given->is_revoked ? "true" : "false");
    return gw_file_replace(path.text, text, error);
}

static gw_status draw_digits(char *out, size_t count, gw_error *error) {
    if (RAND_priv_bytes((uint8_t *)out, (int)count) != 1)
        return gw_fail(error, GW_FAILED, "OpenSSL has no random numbers");
    for (size_t i = 0; i < count; i++)
        out[i] = DIGITS[(uint8_t)out[i] % 16];
    out[count] = '\0';
    return GW_OK;
}

gw_status gw_token_create(const char *directory, int64_t expires_s, gw_token *token,
                          gw_error *error) {
    record made = {.expires_s = expires_s};
    gw_path path;
    GW_TRY(gw_authority_pin(directory, &token->pin, error));
    GW_TRY(draw_digits(token->id, GW_TOKEN_ID_DIGITS, error));
    GW_TRY(draw_digits(token->secret, GW_TOKEN_SECRET_DIGITS, error));
    GW_TRY(digest_of(token->secret, &made.digest, error));
    GW_TRY(gw_path_join(&path, directory, DIRECTORY, error));
    GW_TRY(gw_directory_create(path.text, error));
    return write_record(directory, token->id, &made, error);
}

static bool has_expired(const record *found) {
    return gw_wall_time_s() >= (double)found->expires_s;
}

gw_status gw_token_check(const char *directory, const gw_token *token, gw_error *error) {
    const char *id = token->id;
    static const char remedy[] =
        "`gradwire token create` on the coordinator's machine gives another";
    record found;
    gw_sha256_text digest;
    GW_TRY(digest_of(token->secret, &digest, error));
    if (!read_record(directory, id, &found) ||
        CRYPTO_memcmp(digest.text, found.digest.text, sizeof digest.text) != 0)
        return gw_fail(error, GW_INVALID, "the token is wrong: check that it was copied whole");
    if (found.is_revoked)
        return gw_fail(error, GW_INVALID, "the token %s was revoked: %s", id, remedy);
    if (has_expired(&found))
        return gw_fail(error, GW_INVALID, "the token %s has expired: %s", id, remedy);
    return GW_OK;
}

gw_status gw_token_revoke(const char *directory, const char *id, gw_error *error) {
    record found;
    if (!read_record(directory, id, &found))
        return gw_fail(error, GW_INVALID,
                       "there is no such token: `gradwire token list` has their ids");
    found.is_revoked = true;
    return write_record(directory, id, &found, error);
}

gw_status gw_token_list(const char *directory,
                        void (*visit)(void *context, const char *id, int64_t expires_s),
                        void *context, gw_error *error) {
    gw_path path;
    record found;
    GW_TRY(gw_path_join(&path, directory, DIRECTORY, error));
    DIR *listing = opendir(path.text);
    if (!listing)
        return gw_fail_on_path(error, "read", path.text);
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (read_record(directory, entry->d_name, &found) && !found.is_revoked &&
            !has_expired(&found))
            visit(context, entry->d_name, found.expires_s);
    closedir(listing);
    return GW_OK;
}
