#include "common/trust/authority.h"

#include <inttypes.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/rpc/security.h"

enum {
    BACKDATED_S = 3600, /* for machines whose clocks are behind */
    SERIAL_BITS = 127
};

typedef struct identity {
    X509 *certificate;
    EVP_PKEY *key;
} identity;

/* What sets a kind of certificate apart, in OpenSSL's notation. */
typedef struct profile {
    const char *name, *constraints, *key_usage, *usages, *dns_name;
} profile;

static const profile authority = {"CA", "critical,CA:TRUE", "critical,keyCertSign,cRLSign"};
static const profile roles[] = {
    {"node", "critical,CA:FALSE", "critical,digitalSignature", "serverAuth,clientAuth",
     "DNS:" GW_NODE_DNS_NAME},
    {"operator", "critical,CA:FALSE", "critical,digitalSignature", "clientAuth",
     "DNS:" GW_OPERATOR_DNS_NAME},
};

static void free_identity(identity *gone) {
    X509_free(gone->certificate);
    EVP_PKEY_free(gone->key);
}

static bool extend(X509 *certificate, X509 *issuer, int kind, const char *value) {
    if (!value)
        return true;
    X509V3_CTX context = {0};
    X509V3_set_ctx(&context, issuer, certificate, NULL, NULL, 0);
    X509_EXTENSION *extension = X509V3_EXT_nconf_nid(NULL, &context, kind, value);
    bool is_added = extension && X509_add_ext(certificate, extension, -1);
    X509_EXTENSION_free(extension);
    return is_added;
}

/* The name is unique, so that a message can tell two clusters' CAs apart. */
static bool name_uniquely(X509 *certificate, const char *kind) {
    char name[64];
    gw_format(name, sizeof name, "Gradwire %s %08" PRIx32, kind, (uint32_t)gw_random_id());
    BIGNUM *serial = BN_new();
    bool is_named = serial && BN_rand(serial, SERIAL_BITS, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) &&
                    BN_to_ASN1_INTEGER(serial, X509_get_serialNumber(certificate)) &&
                    X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN",
                                               MBSTRING_ASC, (const uint8_t *)name, -1, -1, 0);
    BN_free(serial);
    return is_named;
}

static gw_status fail_in_openssl(const char *what, gw_error *error) {
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    return gw_fail(error, GW_FAILED, "OpenSSL could not %s: %s", what,
                   reason ? reason : "it gives no reason");
}

static EVP_PKEY *make_key(void) {
    return EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256");
}

/* `made` gets a key unless it has one, and may be its own issuer. Free it even after a failure. */
static gw_status issue(identity *made, const profile *kind, const identity *issuer, uint64_t days,
                       gw_error *error) {
    X509 *certificate = made->certificate = X509_new();
    made->key = made->key ? made->key : make_key();
    X509 *signer = issuer->certificate;
    if (certificate && made->key && X509_set_version(certificate, X509_VERSION_3) &&
        name_uniquely(certificate, kind->name) &&
        X509_set_issuer_name(certificate, X509_get_subject_name(signer)) &&
        X509_gmtime_adj(X509_getm_notBefore(certificate), -BACKDATED_S) &&
        X509_time_adj_ex(X509_getm_notAfter(certificate), (int)days, 0, NULL) &&
        X509_set_pubkey(certificate, made->key) &&
        extend(certificate, signer, NID_basic_constraints, kind->constraints) &&
        extend(certificate, signer, NID_key_usage, kind->key_usage) &&
        extend(certificate, signer, NID_ext_key_usage, kind->usages) &&
        extend(certificate, signer, NID_subject_alt_name, kind->dns_name) &&
        extend(certificate, signer, NID_subject_key_identifier, "hash") &&
        extend(certificate, signer, NID_authority_key_identifier, "keyid") &&
        X509_sign(certificate, issuer->key, EVP_sha256()))
        return GW_OK;
    return fail_in_openssl("make a certificate", error);
}

/* Takes the text out of a memory BIO, and frees that. */
static gw_status take_text(BIO *written, bool is_whole, gw_pem *pem, gw_error *error) {
    int size = written && is_whole ? BIO_read(written, pem->text, sizeof pem->text) : 0;
    BIO_free(written);
    if (size <= 0 || size == sizeof pem->text)
        return fail_in_openssl("write a certificate", error);
    pem->text[size] = '\0';
    return GW_OK;
}

/* Writes whichever half of `what` is there, and then `issuer` unless that is NULL. */
static gw_status save(const char *directory, const char *name, identity what, X509 *issuer,
                      gw_error *error) {
    gw_path path;
    gw_pem pem;
    GW_TRY(gw_path_join(&path, directory, name, error));
    BIO *out = BIO_new(BIO_s_mem());
    bool is_whole = out &&
                    (what.key ? PEM_write_bio_PrivateKey(out, what.key, NULL, NULL, 0, NULL, NULL)
                              : PEM_write_bio_X509(out, what.certificate)) &&
                    (!issuer || PEM_write_bio_X509(out, issuer));
    GW_TRY(take_text(out, is_whole, &pem, error));
    return gw_file_replace(path.text, pem.text, error);
}

static gw_status create_authority(const char *directory, identity *ca, gw_error *error) {
    static const char *const taken[] = {GW_CA_KEY_FILE, GW_CA_FILE, "node", "operator"};
    for (size_t i = 0; i < GW_COUNT(taken); i++) {
        gw_path path;
        GW_TRY(gw_path_join(&path, directory, taken[i], error));
        if (gw_path_exists(path.text))
            return gw_fail(error, GW_INVALID,
                           "%s already exists: pass --renew for new certificates from the same CA, "
                           "or name another directory",
                           path.text);
    }
    GW_TRY(issue(ca, &authority, ca, GW_CA_DAYS, error));
    GW_TRY(gw_directory_create(directory, error));
    GW_TRY(save(directory, GW_CA_KEY_FILE, (identity){.key = ca->key}, NULL, error));
    return save(directory, GW_CA_FILE, (identity){ca->certificate}, NULL, error);
}

static gw_status read_authority(const char *directory, identity *ca, gw_error *error) {
    for (int is_key = 0; is_key <= 1; is_key++) {
        gw_path path;
        GW_TRY(gw_path_join(&path, directory, is_key ? GW_CA_KEY_FILE : GW_CA_FILE, error));
        FILE *file = fopen(path.text, "re");
        if (!file)
            return gw_fail_on_path(error, "read", path.text);
        if (is_key)
            ca->key = PEM_read_PrivateKey(file, NULL, NULL, NULL);
        else
            ca->certificate = PEM_read_X509(file, NULL, NULL, NULL);
        fclose(file);
    }
    if (!ca->key || !ca->certificate || X509_check_private_key(ca->certificate, ca->key) != 1)
        return gw_fail(error, GW_INVALID,
                       GW_CA_FILE " and " GW_CA_KEY_FILE " in %s are not a certificate and its key",
                       directory);
    if (X509_cmp_current_time(X509_get0_notAfter(ca->certificate)) <= 0)
        return gw_fail(error, GW_INVALID, "the CA in %s has expired: make another", directory);
    return GW_OK;
}

/* A role's own list of CAs is left alone, since it may have been given a second. */
static gw_status save_role(const char *directory, const identity *ca, const identity *made,
                           bool shows_ca, gw_error *error) {
    gw_path trusted;
    GW_TRY(gw_path_join(&trusted, directory, GW_CA_FILE, error));
    GW_TRY(gw_directory_create(directory, error));
    if (!gw_path_exists(trusted.text))
        GW_TRY(save(directory, GW_CA_FILE, (identity){ca->certificate}, NULL, error));
    GW_TRY(save(directory, GW_KEY_FILE, (identity){.key = made->key}, NULL, error));
    return save(directory, GW_CERTIFICATE_FILE, (identity){made->certificate},
                shows_ca ? ca->certificate : NULL, error);
}

static gw_status write_role(const char *directory, const profile *role, const identity *ca,
                            gw_authority_options options, gw_error *error) {
    gw_path own;
    identity made = {0};
    GW_TRY(gw_path_join(&own, directory, role->name, error));
    gw_status status = issue(&made, role, ca, options.days, error);
    if (status == GW_OK)
        status = save_role(own.text, ca, &made, options.shows_ca, error);
    free_identity(&made);
    return status;
}

gw_status gw_authority_write(const char *directory, gw_authority_options options, gw_error *error) {
    identity ca = {0};
    gw_status status = options.renews ? read_authority(directory, &ca, error)
                                      : create_authority(directory, &ca, error);
    for (size_t i = 0; i < GW_COUNT(roles) && status == GW_OK; i++)
        status = write_role(directory, &roles[i], &ca, options, error);
    free_identity(&ca);
    return status;
}

static bool find_pin(const X509 *certificate, gw_sha256_text *pin) {
    uint8_t *key = NULL;
    gw_error unused;
    int size = i2d_X509_PUBKEY(X509_get_X509_PUBKEY(certificate), &key);
    bool is_found =
        size > 0 && gw_sha256_text_of((gw_piece){key, (size_t)size}, pin, &unused) == GW_OK;
    OPENSSL_free(key);
    return is_found;
}

gw_status gw_authority_pin(const char *directory, gw_sha256_text *pin, gw_error *error) {
    identity ca = {0};
    gw_status status = read_authority(directory, &ca, error);
    if (status == GW_OK && !find_pin(ca.certificate, pin))
        status = fail_in_openssl("read the CA's key", error);
    free_identity(&ca);
    return status;
}

static gw_status text_of(X509 *certificate, gw_pem *pem, gw_error *error) {
    BIO *out = BIO_new(BIO_s_mem());
    return take_text(out, out && PEM_write_bio_X509(out, certificate), pem, error);
}

/* Anyone can put the CA's public key in a certificate, but only the CA can sign that with it. */
bool gw_authority_find(const struct ssl_st *connection, const char *pin, gw_pem *found) {
    STACK_OF(X509) *chain = SSL_get_peer_cert_chain(connection);
    gw_sha256_text its_pin;
    gw_error unused;
    for (int i = 0; i < sk_X509_num(chain); i++) {
        X509 *each = sk_X509_value(chain, i);
        if (find_pin(each, &its_pin) && strcmp(its_pin.text, pin) == 0 &&
            X509_verify(each, X509_get0_pubkey(each)) == 1)
            return text_of(each, found, &unused) == GW_OK;
    }
    return false;
}

/* Only the request's key is taken, so no request can ask for another role. */
gw_status gw_authority_admit(const char *directory, const char *request, gw_pem *certificate,
                             gw_error *error) {
    BIO *in = BIO_new_mem_buf(request, -1);
    X509_REQ *asked = in ? PEM_read_bio_X509_REQ(in, NULL, NULL, "") : NULL;
    identity ca = {0}, made = {.key = asked ? X509_REQ_get_pubkey(asked) : NULL};
    bool is_sound = made.key && EVP_PKEY_is_a(made.key, "EC") &&
                    EVP_PKEY_get_bits(made.key) >= 256 && X509_REQ_verify(asked, made.key) == 1;
    gw_status status = is_sound
                           ? read_authority(directory, &ca, error)
                           : gw_fail(error, GW_INVALID, "the certificate request is malformed");
    if (status == GW_OK)
        status = issue(&made, &roles[0], &ca, GW_CERTIFICATE_DAYS, error);
    if (status == GW_OK)
        status = text_of(made.certificate, certificate, error);
    free_identity(&ca);
    free_identity(&made);
    X509_REQ_free(asked);
    BIO_free(in);
    ERR_clear_error();
    return status;
}

static gw_status find_key(const char *directory, identity *own, gw_error *error) {
    gw_path path;
    GW_TRY(gw_path_join(&path, directory, GW_KEY_FILE, error));
    FILE *file = fopen(path.text, "re");
    if (file) {
        own->key = PEM_read_PrivateKey(file, NULL, NULL, "");
        fclose(file);
    }
    if (own->key)
        return GW_OK;
    own->key = make_key();
    return own->key ? save(directory, GW_KEY_FILE, *own, NULL, error)
                    : fail_in_openssl("make a key", error);
}

gw_status gw_authority_request(const char *directory, gw_pem *request, gw_error *error) {
    identity own = {0};
    gw_status status = find_key(directory, &own, error);
    if (status == GW_OK) {
        X509_REQ *made = X509_REQ_new();
        BIO *out = BIO_new(BIO_s_mem());
        bool is_whole = made && out && X509_REQ_set_pubkey(made, own.key) &&
                        X509_REQ_sign(made, own.key, EVP_sha256()) &&
                        PEM_write_bio_X509_REQ(out, made);
        status = take_text(out, is_whole, request, error);
        X509_REQ_free(made);
    }
    free_identity(&own);
    return status;
}

gw_status gw_authority_store(const char *directory, const char *name, const char *pem,
                             gw_error *error) {
    BIO *in = BIO_new_mem_buf(pem, -1);
    identity given = {in ? PEM_read_bio_X509(in, NULL, NULL, "") : NULL};
    gw_status status = given.certificate ? save(directory, name, given, NULL, error)
                                         : gw_fail(error, GW_FAILED, "it has sent no certificate");
    free_identity(&given);
    BIO_free(in);
    return status;
}
