#include "cli/client/join.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/file_lock.h"
#include "common/base/log.h"
#include "common/base/privacy.h"
#include "common/base/text.h"
#include "common/rpc/call.h"
#include "common/trust/authority.h"
#include "common/trust/token.h"
#include "common/wire/protocol.h"

enum {
    ATTEMPT_MS = 5000,
    ANSWER_MS = 30000,
    BACKOFF_MS = 500
};

const char *gw_join_token(const char *flag) {
    const char *given = flag ? flag : getenv("GRADWIRE_JOIN");
    return given && given[0] ? given : NULL;
}

/* An editor may have put a byte order mark before the token, and white space around it. */
static gw_status read_token_file(const char *path, gw_token *token, gw_error *error) {
    char text[1024] = "";
    FILE *file = fopen(path, "re");
    if (!file) /* the message leaves the path out, since it may be a token that was mistyped */
        return gw_fail(error, GW_INVALID,
                       "the join token does not begin with " GW_TOKEN_PREFIX
                       ", and is no file that can be read: %s",
                       strerror(errno));
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    char *start = text + strspn(text, "\xef\xbb\xbf \t\r\n");
    start[strcspn(start, " \t\r\n")] = '\0';
    return gw_token_parse(start, token, error) ? gw_fail_within(error, "%s", path) : GW_OK;
}

static gw_status take_token(const char *given, gw_token *token, gw_error *error) {
    bool is_token = strncmp(given, GW_TOKEN_PREFIX, strlen(GW_TOKEN_PREFIX)) == 0;
    gw_status status =
        is_token ? gw_token_parse(given, token, error) : read_token_file(given, token, error);
    if (is_token)
        memset((char *)given, '*', strlen(given));
    unsetenv("GRADWIRE_JOIN");
    return status;
}

/* Gives a socket that blocks, but not for long. */
static gw_status connect_to(const gw_address *address, int *socket, gw_error *error) {
    struct timeval limit = {.tv_sec = ATTEMPT_MS / 1000};
    int cause = ETIMEDOUT;
    *socket = gw_address_connect(address);
    if (*socket < 0)
        return gw_fail(error, GW_UNREACHABLE, "its name is unknown, or there is no route to it");
    if (poll(&(struct pollfd){*socket, POLLOUT}, 1, ATTEMPT_MS) > 0)
        getsockopt(*socket, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    fcntl(*socket, F_SETFL, 0);
    setsockopt(*socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(*socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    return cause ? gw_fail(error, GW_UNREACHABLE, "%s", strerror(cause)) : GW_OK;
}

static gw_status shake_hands(SSL *connection, int socket, gw_error *error) {
    if (!connection || !SSL_set_fd(connection, socket))
        return gw_fail(error, GW_EXHAUSTED, "out of memory");
    SSL_set_alpn_protos(connection, (const uint8_t *)"\2h2", 3);
    int outcome = SSL_get_error(connection, SSL_connect(connection));
    if (SSL_get_peer_cert_chain(connection))
        return GW_OK;
    if (outcome == SSL_ERROR_WANT_READ)
        return gw_fail(error, GW_UNREACHABLE, "it does not answer");
    return gw_fail(error, GW_INVALID, "it does not speak TLS, so it is not the token's cluster");
}

/* This handshake trusts nobody and sends nothing. It only looks for the CA that the token pins, by
 * which the next connection checks the coordinator before the secret is sent. */
static gw_status fetch_authority(const gw_token *token, gw_pem *authority, gw_error *error) {
    int socket;
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    SSL *connection = context ? SSL_new(context) : NULL;
    gw_status status = connect_to(&token->coordinator, &socket, error);
    if (status == GW_OK)
        status = shake_hands(connection, socket, error);
    if (status == GW_OK && !gw_authority_find(connection, token->pin.text, authority))
        status =
            gw_fail(error, GW_INVALID,
                    "it belongs to another cluster: its CA is not the one that the token pins");
    SSL_free(connection);
    SSL_CTX_free(context);
    ERR_clear_error(); /* gRPC shares this thread's queue of errors */
    if (socket >= 0)
        close(socket);
    return status;
}

static gw_status store_certificate(void *directory, const void *answer, gw_error *error) {
    const Gw__Admission *admission = answer;
    return gw_authority_store(directory, GW_CERTIFICATE_FILE, admission->certificate, error);
}

static gw_status obtain_certificate(const gw_token *token, const gw_pem *authority, char *directory,
                                    gw_error *error) {
    gw_pem request;
    GW_TRY(gw_authority_request(directory, &request, error));
    GW_TRY(gw_authority_store(directory, GW_CA_FILE, authority->text, error));
    Gw__AdmitRequest asked = GW__ADMIT_REQUEST__INIT;
    asked.certificate_request = request.text;
    gw_call call = {&token->coordinator, GW_METHOD_ADMIT,   &asked.base, &gw__admission__descriptor,
                    ANSWER_MS,           store_certificate, directory};
    GW_TRY(gw_credentials_trust(authority->text, gw_token_bearer(token).text, &call.security.tls,
                                error));
    gw_status status = gw_call_run(&call, error);
    gw_credentials_release(call.security.tls);
    return status;
}

/* Machines may share a home directory, and each keeps a key of its own there. */
static gw_status enter(const gw_token *token, const gw_pem *authority, gw_path *directory,
                       gw_error *error) {
    char host[64] = "", name[128];
    gw_path lock_path;
    int lock;
    gethostname(host, sizeof host - 1);
    gw_format(name, sizeof name, "joined-%.16s-%.*s", token->pin.text, (int)strcspn(host, "/"),
              host);
    GW_TRY(gw_user_state_path(name, directory, error));
    GW_TRY(gw_directory_create_private(directory->text, error));
    GW_TRY(gw_path_join(&lock_path, directory->text, GW_LOCK_FILE, error));
    GW_TRY(gw_file_lock(lock_path.text, &lock, error));
    gw_status status = obtain_certificate(token, authority, directory->text, error);
    close(lock);
    return status;
}

static gw_status try_once(const gw_token *token, gw_path *directory, gw_error *error) {
    gw_pem authority;
    GW_TRY(fetch_authority(token, &authority, error));
    return enter(token, &authority, directory, error);
}

gw_status gw_join(const char *given, uint64_t timeout_ms, gw_cluster_access *access,
                  gw_error *error) {
    gw_token token;
    GW_TRY(take_token(given, &token, error));
    access->coordinator = gw_address_format(&token.coordinator);
    int64_t give_up_ms = gw_now_ms() + (int64_t)timeout_ms;
    for (bool has_warned = false; try_once(&token, &access->tls, error); has_warned = true) {
        if (error->status != GW_UNREACHABLE || gw_now_ms() >= give_up_ms)
            return gw_fail_within(error, "could not join the coordinator at %s",
                                  access->coordinator.text);
        if (!has_warned)
            gw_log(GW_LOG_WARN, "waiting for the coordinator at %s: %s", access->coordinator.text,
                   error->message);
        poll(NULL, 0, BACKOFF_MS);
    }
    return GW_OK;
}
