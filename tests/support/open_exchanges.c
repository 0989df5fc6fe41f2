/* open_exchanges COORDINATOR TLS...: for each pair, a job of one rank, all open at once, which
 * prints the average of its own number. A TLS of "-" passes the options of the first release, with
 * no memory after them. */
#include <gradwire/gradwire.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    JOB_LIMIT = 4
};

static const gw_exchange_options *as_first_release(gw_exchange_options options) {
    size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + page, page, PROT_NONE) != 0)
        _exit(2);
    options.size = offsetof(gw_exchange_options, tls);
    return memcpy(pages + page - options.size, &options, options.size);
}

static gw_status open_job(const char *coordinator, const char *tls, gw_exchange **exchange,
                          gw_error *error) {
    static const gw_tensor manifest[] = {{"weight", GW_FLOAT32, 1, {1}}};
    char job[32];
    snprintf(job, sizeof job, "job-%d", getpid());
    gw_exchange_options options = {sizeof options, coordinator, job, .world = 1, .tls = tls};
    return gw_exchange_open(strcmp(tls, "-") == 0 ? as_first_release(options) : &options, manifest,
                            1, exchange, error);
}

static gw_status average(gw_exchange *exchange, float *value, gw_error *error) {
    const gw_step *step;
    if (gw_exchange_bind(exchange, 0, value + 1, error) ||
        gw_exchange_next(exchange, &step, error) || gw_exchange_begin(exchange, 0, 1, error) ||
        gw_exchange_push(exchange, 0, value, NULL, error) ||
        gw_exchange_commit(exchange, NULL, error))
        return error->status;
    printf("%g\n", value[1]);
    return GW_OK;
}

int main(int argc, char **argv) {
    gw_exchange *exchanges[JOB_LIMIT] = {0};
    float values[JOB_LIMIT][2] = {{1}, {2}, {3}, {4}};
    int count = argc <= 2 * JOB_LIMIT ? (argc - 1) / 2 : JOB_LIMIT;
    gw_error error;
    gw_status status = GW_OK;
    for (int i = 0; i < count && status == GW_OK; i++)
        status = open_job(argv[2 * i + 1], argv[2 * i + 2], &exchanges[i], &error);
    for (int i = 0; i < count && status == GW_OK; i++)
        status = average(exchanges[i], values[i], &error);
    if (status != GW_OK)
        fprintf(stderr, "%s\n", error.message);
    for (int i = 0; i < count; i++)
        gw_exchange_close(exchanges[i]);
    return status != GW_OK;
}
