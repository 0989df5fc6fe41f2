#include "common/rpc/keyring.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

#define FILE_LIMIT_BYTES GW_MIB

typedef STACK_OF(X509) certificate_list;

static gw_status read_open_file(int file, const char *path, char **text, gw_error *error) {
    struct stat facts;
    if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode) ||
        (uint64_t)facts.st_size > FILE_LIMIT_BYTES)
        return gw_fail(error, GW_INVALID, "%s is not a file of at most 1 MiB", path);
    GW_TRY(GW_NEW(*text, (size_t)facts.st_size + 1, error));
    return read(file, *text, (size_t)facts.st_size) >= 0 ? GW_OK
                                                         : gw_fail_on_path(error, "read", path);
}

/* The file is not mapped, since its writer may truncate it at any moment. */
static gw_status read_file(const char *directory, const char *name, char **text, gw_error *error) {
    gw_path path;
    GW_TRY(gw_path_join(&path, directory, name, error));
    int file = open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0 && errno == ENOENT)
        return gw_fail(error, GW_INVALID,
                       "%s is missing: TLS needs " GW_CA_FILE ", " GW_CERTIFICATE_FILE
                       " and " GW_KEY_FILE
                       ", as `gradwire certs DIR` writes them to DIR/node and DIR/operator",
                       path.text);
    if (file < 0)
        return gw_fail_on_path(error, "read", path.text);
    gw_status status = read_open_file(file, path.text, text, error);
    close(file);
    return status;
}

gw_status gw_keyring_read(const char *directory, gw_keyring *keyring, gw_error *error) {
    *keyring = (gw_keyring){0};
    GW_TRY(read_file(directory, GW_CA_FILE, &keyring->authorities, error));
    GW_TRY(read_file(directory, GW_CERTIFICATE_FILE, &keyring->chain, error));
    return read_file(directory, GW_KEY_FILE, &keyring->key, error);
}

bool gw_keyring_equals(const gw_keyring *a, const gw_keyring *b) {
    return strcmp(a->authorities, b->authorities) == 0 && strcmp(a->chain, b->chain) == 0 &&
           strcmp(a->key, b->key) == 0;
}

void gw_keyring_free(gw_keyring *keyring) {
    if (keyring->key)
        OPENSSL_cleanse(keyring->key, strlen(keyring->key));
    free(keyring->authorities);
    free(keyring->chain);
    free(keyring->key);
    *keyring = (gw_keyring){0};
}

static gw_short_text date_text(const ASN1_TIME *time) {
    gw_short_text out = {"an unreadable date"};
    struct tm parts;
    if (ASN1_TIME_to_tm(time, &parts))
        strftime(out.text, sizeof out.text, "%Y-%m-%d %H:%M:%S UTC", &parts);
    return out;
}

static gw_status check_dates(const X509 *certificate, gw_error *error) {
    const ASN1_TIME *first = X509_get0_notBefore(certificate);
    const ASN1_TIME *last = X509_get0_notAfter(certificate);
    if (X509_cmp_current_time(last) <= 0)
        return gw_fail(error, GW_INVALID, "expired on %s", date_text(last).text);
    if (X509_cmp_current_time(first) >= 0)
        return gw_fail(error, GW_INVALID, "is not valid until %s (is a clock wrong?)",
                       date_text(first).text);
    return GW_OK;
}

static bool has_name(const X509 *certificate, const char *name) {
    return X509_check_host((X509 *)certificate, name, 0,
                           X509_CHECK_FLAG_NO_WILDCARDS | X509_CHECK_FLAG_NEVER_CHECK_SUBJECT,
                           NULL) == 1;
}

gw_status gw_certificate_check(const X509 *certificate, gw_roles roles, gw_error *error) {
    GW_TRY(check_dates(certificate, error));
    bool is_node = has_name(certificate, GW_NODE_DNS_NAME);
    if (is_node == has_name(certificate, GW_OPERATOR_DNS_NAME))
        return gw_fail(error, GW_INVALID,
                       "states %s: its DNS names must include just one of " GW_NODE_DNS_NAME
                       " and " GW_OPERATOR_DNS_NAME,
                       is_node ? "both roles" : "no role");
    if (!(roles & (is_node ? GW_NODES : GW_OPERATORS)))
        return gw_fail(error, GW_INVALID, "has the wrong role: it is %s",
                       is_node ? "a node's, and this takes an operator's"
                               : "an operator's, and this takes a node's");
    return GW_OK;
}

/* Without this callback, OpenSSL would ask for a password on the terminal. */
static int give_no_password(char *out, int bytes, int is_writing, void *context) {
    return -1;
}

gw_status gw_certificate_check_text(const char *pem, size_t bytes, gw_roles roles,
                                    gw_error *error) {
    BIO *source = BIO_new_mem_buf(pem, (int)bytes);
    X509 *certificate = source ? PEM_read_bio_X509(source, NULL, give_no_password, NULL) : NULL;
    gw_status status = certificate ? gw_certificate_check(certificate, roles, error)
                                   : gw_fail(error, GW_INVALID, "cannot be read");
    X509_free(certificate);
    BIO_free(source);
    ERR_clear_error(); /* gRPC shares this thread's queue of errors */
    return status;
}

static gw_status word_rejection(X509_STORE_CTX *chain, const char *directory, gw_error *error) {
    int code = X509_STORE_CTX_get_error(chain);
    const X509 *culprit = X509_STORE_CTX_get_current_cert(chain);
    char issuer[100];
    gw_error dates;
    switch (code) {
    case X509_V_ERR_CERT_HAS_EXPIRED:
    case X509_V_ERR_CERT_NOT_YET_VALID:
        if (check_dates(culprit, &dates) == GW_OK)
            break;
        return gw_fail(error, GW_INVALID, "%s%s",
                       X509_STORE_CTX_get_error_depth(chain) ? "comes from a CA that " : "",
                       dates.message);
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT:
        return gw_fail(error, GW_INVALID, "comes from a CA whose root is not in %s/" GW_CA_FILE,
                       directory);
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE:
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:
        X509_NAME_oneline(X509_get_issuer_name(culprit), issuer, sizeof issuer);
        return gw_fail(error, GW_INVALID,
                       "comes from a foreign CA (%s), which is not in %s/" GW_CA_FILE,
                       issuer + (issuer[0] == '/'), directory);
    case X509_V_ERR_INVALID_PURPOSE:
        return gw_fail(error, GW_INVALID,
                       "lacks a usage: it needs client auth, and a node's needs server auth too");
    default:
        break;
    }
    return gw_fail(error, GW_INVALID, "is not valid: %s", X509_verify_cert_error_string(code));
}

/* A wrong role explains a missing key usage, but means nothing in a certificate from another CA. */
gw_status gw_certificate_verify(X509_STORE_CTX *chain, const char *directory, gw_roles roles,
                                gw_error *error) {
    bool is_sound = X509_verify_cert(chain) == 1;
    if (is_sound || X509_STORE_CTX_get_error(chain) == X509_V_ERR_INVALID_PURPOSE)
        GW_TRY(gw_certificate_check(X509_STORE_CTX_get0_cert(chain), roles, error));
    return is_sound ? GW_OK : word_rejection(chain, directory, error);
}

/* What a keyring's texts hold. */
typedef struct contents {
    certificate_list *authorities, *chain;
    EVP_PKEY *key;
} contents;

/* Returns NULL if there is no certificate, or if one is cut short. */
static certificate_list *parse_certificates(const char *pem) {
    BIO *source = BIO_new_mem_buf(pem, -1);
    certificate_list *list = sk_X509_new_null();
    ERR_clear_error();
    for (X509 *next; source && (next = PEM_read_bio_X509(source, NULL, give_no_password, NULL));)
        if (sk_X509_push(list, next) <= 0)
            X509_free(next);
    BIO_free(source);
    if (sk_X509_num(list) > 0 && ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE)
        return list;
    sk_X509_pop_free(list, X509_free);
    return NULL;
}

static gw_status parse(const gw_keyring *keyring, const char *directory, contents *out,
                       gw_error *error) {
    out->authorities = parse_certificates(keyring->authorities);
    out->chain = parse_certificates(keyring->chain);
    if (!out->authorities || !out->chain)
        return gw_fail(error, GW_INVALID, "%s/%s does not hold whole PEM certificates", directory,
                       out->authorities ? GW_CERTIFICATE_FILE : GW_CA_FILE);
    BIO *source = BIO_new_mem_buf(keyring->key, -1);
    out->key = source ? PEM_read_bio_PrivateKey(source, NULL, give_no_password, NULL) : NULL;
    BIO_free(source);
    if (!out->key)
        return gw_fail(error, GW_INVALID,
                       "%s/" GW_KEY_FILE " does not hold a whole PEM key without a password",
                       directory);
    if (X509_check_private_key(sk_X509_value(out->chain, 0), out->key) != 1)
        return gw_fail(error, GW_INVALID,
                       "%s/" GW_KEY_FILE " does not match the certificate in " GW_CERTIFICATE_FILE,
                       directory);
    return GW_OK;
}

static gw_status fill_context(SSL_CTX *context, const contents *parsed, const char *directory,
                              gw_error *error) {
    ERR_clear_error();
    bool is_filled = context && SSL_CTX_use_certificate(context, sk_X509_value(parsed->chain, 0)) &&
                     SSL_CTX_use_PrivateKey(context, parsed->key);
    for (int i = 1; is_filled && i < sk_X509_num(parsed->chain); i++)
        is_filled = SSL_CTX_add1_chain_cert(context, sk_X509_value(parsed->chain, i));
    for (int i = 0; is_filled && i < sk_X509_num(parsed->authorities); i++)
        is_filled = X509_STORE_add_cert(SSL_CTX_get_cert_store(context),
                                        sk_X509_value(parsed->authorities, i));
    if (is_filled)
        return GW_OK;
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    return gw_fail(error, GW_INVALID, "OpenSSL refuses the certificates in %s: %s", directory,
                   reason ? reason : "it gives no reason");
}

static gw_status verify_own(SSL_CTX *context, const contents *parsed, const char *directory,
                            gw_roles roles, int purpose, gw_error *error) {
    X509_STORE_CTX *chain = X509_STORE_CTX_new();
    gw_status status = GW_OK;
    if (!chain ||
        !X509_STORE_CTX_init(chain, SSL_CTX_get_cert_store(context),
                             sk_X509_value(parsed->chain, 0), parsed->chain) ||
        !X509_STORE_CTX_set_purpose(chain, purpose)) {
        status = gw_fail(error, GW_EXHAUSTED, "out of memory");
    } else if (gw_certificate_verify(chain, directory, roles, error) != GW_OK) {
        gw_error flaw = *error;
        status = gw_fail(error, GW_INVALID, "the certificate %s/" GW_CERTIFICATE_FILE " %s",
                         directory, flaw.message);
    }
    X509_STORE_CTX_free(chain);
    return status;
}

gw_status gw_keyring_load(const gw_keyring *keyring, const char *directory, gw_roles roles,
                          SSL_CTX **context, gw_error *error) {
    contents parsed = {0};
    *context = SSL_CTX_new(TLS_client_method());
    bool is_fit =
        parse(keyring, directory, &parsed, error) == GW_OK &&
        fill_context(*context, &parsed, directory, error) == GW_OK &&
        !verify_own(*context, &parsed, directory, roles, X509_PURPOSE_SSL_CLIENT, error) &&
        (roles != GW_NODES ||
         !verify_own(*context, &parsed, directory, roles, X509_PURPOSE_SSL_SERVER, error));
    sk_X509_pop_free(parsed.authorities, X509_free);
    sk_X509_pop_free(parsed.chain, X509_free);
    EVP_PKEY_free(parsed.key);
    ERR_clear_error();
    if (is_fit)
        return GW_OK;
    SSL_CTX_free(*context);
    *context = NULL;
    return gw_error_status(error);
}
