/* average RANK: one of two workers that average a small gradient for three steps. */
#include <gradwire/gradwire.h>
#include <stdio.h>
#include <stdlib.h>

static float gradient[4], average[4];

static gw_status run_step(gw_exchange *exchange, uint32_t rank, gw_error *error) {
    const gw_step *step;
    if (gw_exchange_next(exchange, &step, error))
        return error->status;
    gradient[0] = (float)(10 * step->number + rank);
    if (gw_exchange_begin(exchange, rank, 1, error) ||
        gw_exchange_push(exchange, 0, gradient, NULL, error) ||
        gw_exchange_commit(exchange, NULL, error))
        return error->status;
    printf("rank %u: the mean is %g\n", rank, average[0]);
    return GW_OK;
}

int main(int argc, char **argv) {
    const gw_tensor manifest[] = {{"weight", GW_FLOAT32, 2, {2, 2}}};
    gw_exchange_options options = GW_EXCHANGE_OPTIONS_INIT;
    options.job = "example";
    options.rank = argc > 1 ? (uint32_t)atoi(argv[1]) : 0;
    options.world = 2;

    gw_exchange *exchange;
    gw_error error;
    gw_status status = gw_exchange_open(&options, manifest, 1, &exchange, &error);
    if (status == GW_OK)
        status = gw_exchange_bind(exchange, 0, average, &error);
    for (int step = 0; step < 3 && status == GW_OK; step++)
        status = run_step(exchange, options.rank, &error);
    if (status != GW_OK)
        fprintf(stderr, "%s\n", error.message);
    gw_exchange_close(exchange);
    return status != GW_OK;
}
