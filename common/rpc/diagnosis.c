#include "common/rpc/diagnosis.h"

#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/rpc/credentials.h"
#include "common/rpc/keyring.h"
#include "common/rpc/user_check.h"

#define MISMATCH "TLS: "

enum {
    TIMEOUT_MS = 2000,
    FRAME_HEADER_BYTES = 9, /* of HTTP/2; the fourth byte is the frame's type */
    SETTINGS_FRAME = 4
};

struct gw_diagnosis {
    gw_loop *loop;
    gw_credentials *tls;
    gw_address address;
    gw_task *finished;
    gw_thread thread;
    int cancellation; /* an eventfd */

    /* Only the diagnosis thread uses these. */
    int64_t deadline_ms;
    bool has_seen_certificate, is_cut_short;
    gw_error finding;
};

static bool await(gw_diagnosis *diagnosis, int socket, short events) {
    struct pollfd watched[] = {{socket, events}, {diagnosis->cancellation, POLLIN}};
    int64_t left_ms = diagnosis->deadline_ms - gw_now_ms();
    diagnosis->is_cut_short |=
        left_ms <= 0 || poll(watched, 2, (int)left_ms) <= 0 || watched[1].revents;
    return !diagnosis->is_cut_short;
}

/* Returns a non-blocking socket, or -1. If the connection failed, so will its first use. */
static int dial(gw_diagnosis *diagnosis) {
    int socket = gw_address_connect(&diagnosis->address);
    if (socket < 0 || await(diagnosis, socket, POLLOUT))
        return socket;
    close(socket);
    return -1;
}

static int judge_peer(X509_STORE_CTX *chain, void *context) {
    gw_diagnosis *diagnosis = context;
    gw_error flaw;
    diagnosis->has_seen_certificate = true;
    if (!diagnosis->tls)
        gw_error_set(&diagnosis->finding, GW_UNREACHABLE,
                     "it speaks TLS, and this end speaks plain text: pass --tls DIR (or set "
                     "GRADWIRE_TLS)");
    else if (gw_certificate_verify(chain, gw_credentials_directory(diagnosis->tls), GW_NODES,
                                   &flaw) != GW_OK)
        gw_error_set(&diagnosis->finding, GW_UNREACHABLE, "its certificate %s", flaw.message);
    return diagnosis->finding.status == GW_OK;
}

/* A server checks the client's certificate only after the client's handshake, and then sends
 * first. */
static bool is_greeted(gw_diagnosis *diagnosis, SSL *connection, int socket) {
    SSL_set_connect_state(connection);
    for (char first;;) {
        int result = SSL_read(connection, &first, 1), need = SSL_get_error(connection, result);
        if ((need != SSL_ERROR_WANT_READ && need != SSL_ERROR_WANT_WRITE) ||
            !await(diagnosis, socket, need == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT))
            return result > 0;
    }
}

static void try_tls(gw_diagnosis *diagnosis, SSL_CTX *context) {
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_cert_verify_callback(context, judge_peer, diagnosis);
    SSL_CTX_set_alpn_protos(context, (const uint8_t *)"\2h2", 3);
    int socket = dial(diagnosis);
    if (socket < 0)
        return;
    SSL *connection = SSL_new(context);
    if (connection && SSL_set_fd(connection, socket) &&
        !is_greeted(diagnosis, connection, socket) && diagnosis->has_seen_certificate &&
        !diagnosis->is_cut_short && diagnosis->finding.status == GW_OK)
        gw_error_set(&diagnosis->finding, GW_UNREACHABLE,
                     "it refuses the certificate %s/" GW_CERTIFICATE_FILE
                     ", whose CA must be foreign to it (or a clock is wrong)",
                     gw_credentials_directory(diagnosis->tls));
    SSL_free(connection);
    close(socket);
}

static void try_plain_text(gw_diagnosis *diagnosis) {
    static const char preface[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    uint8_t frame[FRAME_HEADER_BYTES];
    int socket = dial(diagnosis);
    if (socket < 0)
        return;
    if (send(socket, preface, strlen(preface), MSG_NOSIGNAL) > 0 &&
        await(diagnosis, socket, POLLIN) && recv(socket, frame, sizeof frame, 0) == sizeof frame &&
        frame[0] == 0 && frame[3] == SETTINGS_FRAME)
        gw_error_set(&diagnosis->finding, GW_UNREACHABLE,
                     "it speaks plain text, and this end speaks TLS: give --tls to both or to "
                     "neither");
    close(socket);
}

static void *run(void *argument) {
    gw_diagnosis *diagnosis = argument;
    SSL_CTX *context = diagnosis->tls ? NULL : SSL_CTX_new(TLS_client_method());
    if (diagnosis->tls)
        gw_credentials_load(diagnosis->tls, &context, &diagnosis->finding);
    diagnosis->deadline_ms = gw_now_ms() + TIMEOUT_MS;
    if (context)
        try_tls(diagnosis, context);
    if (context && diagnosis->tls && !diagnosis->has_seen_certificate && !diagnosis->is_cut_short)
        try_plain_text(diagnosis);
    SSL_CTX_free(context);
    gw_loop_post(diagnosis->loop, diagnosis->finished);
    return NULL;
}

gw_diagnosis *gw_diagnosis_begin(gw_loop *loop, gw_credentials *tls, const gw_address *address,
                                 gw_task *finished) {
    gw_diagnosis *diagnosis;
    gw_error ignored; /* gRPC's own message is kept */
    if (GW_NEW(diagnosis, 1, &ignored) != GW_OK)
        return NULL;
    *diagnosis =
        (gw_diagnosis){loop, tls, *address, finished, .cancellation = eventfd(0, EFD_CLOEXEC)};
    if (diagnosis->cancellation >= 0 &&
        gw_thread_start(&diagnosis->thread, "gw-diagnosis", run, diagnosis, &ignored) == GW_OK)
        return diagnosis;
    gw_diagnosis_end(diagnosis, &ignored);
    return NULL;
}

void gw_diagnosis_cancel(gw_diagnosis *diagnosis) {
    if (diagnosis)
        eventfd_write(diagnosis->cancellation, 1);
}

void gw_diagnosis_end(gw_diagnosis *diagnosis, gw_error *why) {
    gw_thread_join(&diagnosis->thread);
    if (diagnosis->finding.status != GW_OK)
        gw_error_set(why, GW_UNREACHABLE, MISMATCH "%s", diagnosis->finding.message);
    if (diagnosis->cancellation >= 0)
        close(diagnosis->cancellation);
    free(diagnosis);
}

bool gw_security_is_mismatch(const gw_error *why) {
    return why->status == GW_UNREACHABLE &&
           (strncmp(why->message, MISMATCH, strlen(MISMATCH)) == 0 ||
            gw_user_check_is_lasting(why));
}
