/* `gradwire certs`: a CA of the cluster's own, and a certificate for each role. */
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/output.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/base/random.h"

#define CA_KEY_FILE "ca.key"

enum {
    CA_DAYS = 3650,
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

/* `made` may be its own issuer. Free it even after a failure. */
static gw_status issue(identity *made, const profile *kind, const identity *issuer, uint64_t days,
                       gw_error *error) {
    X509 *certificate = made->certificate = X509_new();
    made->key = EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256");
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
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    return gw_fail(error, GW_FAILED, "OpenSSL could not make the %s's certificate: %s", kind->name,
                   reason ? reason : "it gives no reason");
}

/* Writes whichever half of `what` is there. The file appears whole, and is never anyone else's to
 * read. */
static gw_status save(const char *directory, const char *name, identity what, gw_error *error) {
    gw_path path, staged;
    GW_TRY(gw_path_join(&path, directory, name, error));
    GW_TRY(gw_path_join(&staged, directory, ".new-XXXXXX", error));
    int descriptor = mkostemp(staged.text, O_CLOEXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (!file)
        return gw_fail_on_path(error, "create", path.text);
    bool is_written = what.key ? PEM_write_PrivateKey(file, what.key, NULL, NULL, 0, NULL, NULL)
                               : PEM_write_X509(file, what.certificate);
    gw_status status = gw_file_close(file, path.text, error);
    if (status == GW_OK && (!is_written || rename(staged.text, path.text) != 0))
        status = gw_fail_on_path(error, "write", path.text);
    if (status != GW_OK)
        unlink(staged.text);
    return status;
}

static gw_status create_authority(const char *directory, identity *ca, gw_error *error) {
    static const char *const taken[] = {CA_KEY_FILE, GW_CA_FILE, "node", "operator"};
    for (size_t i = 0; i < GW_COUNT(taken); i++) {
        gw_path path;
        GW_TRY(gw_path_join(&path, directory, taken[i], error));
        if (gw_path_exists(path.text))
            return gw_fail(error, GW_INVALID,
                           "%s already exists: pass --renew for new certificates from the same CA, "
                           "or name another directory",
                           path.text);
    }
    GW_TRY(issue(ca, &authority, ca, CA_DAYS, error));
    GW_TRY(gw_directory_create(directory, error));
    GW_TRY(save(directory, CA_KEY_FILE, (identity){.key = ca->key}, error));
    return save(directory, GW_CA_FILE, (identity){ca->certificate}, error);
}

static gw_status read_authority(const char *directory, identity *ca, gw_error *error) {
    for (int is_key = 0; is_key <= 1; is_key++) {
        gw_path path;
        GW_TRY(gw_path_join(&path, directory, is_key ? CA_KEY_FILE : GW_CA_FILE, error));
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
                       GW_CA_FILE " and " CA_KEY_FILE " in %s are not a certificate and its key",
                       directory);
    if (X509_cmp_current_time(X509_get0_notAfter(ca->certificate)) <= 0)
        return gw_fail(error, GW_INVALID, "the CA in %s has expired: make another", directory);
    return GW_OK;
}

/* A role's own list of CAs is left alone, since it may have been given a second. */
static gw_status save_role(const char *directory, const identity *ca, const identity *made,
                           gw_error *error) {
    gw_path trusted;
    GW_TRY(gw_path_join(&trusted, directory, GW_CA_FILE, error));
    GW_TRY(gw_directory_create(directory, error));
    if (!gw_path_exists(trusted.text))
        GW_TRY(save(directory, GW_CA_FILE, (identity){ca->certificate}, error));
    GW_TRY(save(directory, GW_KEY_FILE, (identity){.key = made->key}, error));
    return save(directory, GW_CERTIFICATE_FILE, (identity){made->certificate}, error);
}

static gw_status write_role(const char *directory, const profile *role, const identity *ca,
                            uint64_t days, gw_error *error) {
    gw_path own;
    identity made = {0};
    GW_TRY(gw_path_join(&own, directory, role->name, error));
    gw_status status = issue(&made, role, ca, days, error);
    if (status == GW_OK)
        status = save_role(own.text, ca, &made, error);
    free_identity(&made);
    return status;
}

static void report(const gw_invocation *invocation, const char *directory, uint64_t days) {
    gw_path shown; /* as valid UTF-8 */
    gw_format(shown.text, sizeof shown.text, "%s", directory);
    if (invocation->json)
        gw_print_json(json_pack("{s:s+, s:s+, s:I}", "node", shown.text, "/node", "operator",
                                shown.text, "/operator", "days", (json_int_t)days));
    else
        printf("Valid for %" PRIu64 " day%s:\n"
               "  --tls %s/node      for the coordinator, servers, workers and other nodes\n"
               "  --tls %s/operator  to submit and control jobs\n"
               "Only --renew needs %s/" CA_KEY_FILE ": keep it off the cluster.\n",
               days, days == 1 ? "" : "s", shown.text, shown.text, shown.text);
}

static gw_status run(gw_invocation *invocation, gw_error *error) {
    const char *directory = NULL;
    uint64_t days = 365;
    bool renew = false;
    const gw_flag flags[] = {
        {"DIR", NULL, GW_FLAG_TEXT, &directory, "for the CA, and for node/ and operator/"},
        {"--days", "N", GW_FLAG_COUNT, &days,
         "how long the roles' certificates last (default: 365); the CA lasts 3650", 1, CA_DAYS},
        {"--renew", NULL, GW_FLAG_SWITCH, &renew, "replace them, keeping the CA that is there"},
        {0}};
    GW_TRY(gw_flags_parse(invocation, flags, error));
    identity ca = {0};
    gw_status status =
        renew ? read_authority(directory, &ca, error) : create_authority(directory, &ca, error);
    for (size_t i = 0; i < GW_COUNT(roles) && status == GW_OK; i++)
        status = write_role(directory, &roles[i], &ca, days, error);
    free_identity(&ca);
    if (status == GW_OK)
        report(invocation, directory, days);
    return status;
}

const gw_command gw_certs_command = {"certs", "Write a CA, and the certificates that --tls needs",
                                     GW_COMMAND_LOCAL, .run = run};
