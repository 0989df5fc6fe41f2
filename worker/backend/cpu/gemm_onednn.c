#include <dnnl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/backend/cpu/gemm.h"

/* More than the distinct tiles of a model's step. */
#define CACHED_SHAPES 128

typedef struct shape {
    dnnl_dims_t sizes[3], strides[3]; /* of a, b and c */
    int64_t c_is_float, accumulate;
} shape;

typedef struct prepared {
    shape key;
    dnnl_primitive_t primitive; /* NULL if oneDNN cannot do it here */
    dnnl_memory_t operands[3];
} prepared;

struct gw_gemm_engine {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    prepared cache[CACHED_SHAPES];
    size_t prepared_count; /* ever; the oldest is replaced */
};

gw_status gw_gemm_engine_create(gw_gemm_engine **out, gw_error *error) {
    GW_TRY(GW_NEW(*out, 1, error));
    if (dnnl_engine_create(&(*out)->engine, dnnl_cpu, 0) != dnnl_success ||
        dnnl_stream_create(&(*out)->stream, (*out)->engine, dnnl_stream_in_order) != dnnl_success)
        return gw_fail(error, GW_FAILED, "could not start oneDNN");
    return GW_OK;
}

static void discard(prepared *entry) {
    dnnl_primitive_destroy(entry->primitive);
    for (int i = 0; i < 3; i++)
        dnnl_memory_destroy(entry->operands[i]);
    *entry = (prepared){0};
}

void gw_gemm_engine_destroy(gw_gemm_engine *engine) {
    if (!engine)
        return;
    for (size_t i = 0; i < CACHED_SHAPES; i++)
        discard(&engine->cache[i]);
    if (engine->stream)
        dnnl_stream_destroy(engine->stream);
    if (engine->engine)
        dnnl_engine_destroy(engine->engine);
    free(engine);
}

bool gw_gemm_fp32(const gw_gemm *gemm) {
    const gw_matmul *p = &gemm->product;
    return dnnl_sgemm(p->a_transposed ? 'T' : 'N', p->b_transposed ? 'T' : 'N', p->m, p->n, p->k, 1,
                      p->a, (dnnl_dim_t)gemm->a_stride, p->b, (dnnl_dim_t)gemm->b_stride,
                      p->accumulate ? 1 : 0, p->c, (dnnl_dim_t)gemm->c_stride) == dnnl_success;
}

static dnnl_data_type_t operand_type(const shape *key, int operand) {
    return operand == 2 && key->c_is_float ? dnnl_f32 : dnnl_bf16;
}

#if DNNL_VERSION_MAJOR >= 3
static dnnl_primitive_desc_t describe(const shape *key, dnnl_primitive_attr_t attributes,
                                      dnnl_engine_t engine) {
    dnnl_memory_desc_t operands[3] = {0};
    dnnl_primitive_desc_t description = NULL;
    for (int i = 0; i < 3; i++)
        dnnl_memory_desc_create_with_strides(&operands[i], 2, key->sizes[i], operand_type(key, i),
                                             key->strides[i]);
    dnnl_matmul_primitive_desc_create(&description, engine, operands[0], operands[1], NULL,
                                      operands[2], attributes);
    for (int i = 0; i < 3; i++)
        dnnl_memory_desc_destroy(operands[i]);
    return description;
}
#define APPEND_SUM(steps) dnnl_post_ops_append_sum(steps, 1, 0, dnnl_data_type_undef)
#else
static dnnl_primitive_desc_t describe(const shape *key, dnnl_primitive_attr_t attributes,
                                      dnnl_engine_t engine) {
    dnnl_memory_desc_t operands[3];
    dnnl_matmul_desc_t product;
    dnnl_primitive_desc_t description = NULL;
    for (int i = 0; i < 3; i++)
        if (dnnl_memory_desc_init_by_strides(&operands[i], 2, key->sizes[i], operand_type(key, i),
                                             key->strides[i]) != dnnl_success)
            return NULL;
    if (dnnl_matmul_desc_init(&product, &operands[0], &operands[1], NULL, &operands[2]) ==
        dnnl_success)
        dnnl_primitive_desc_create(&description, &product, attributes, engine, NULL);
    return description;
}
#define APPEND_SUM(steps) dnnl_post_ops_append_sum(steps, 1)
#endif

static void prepare(prepared *entry, const shape *key, dnnl_engine_t engine) {
    static const dnnl_query_t queries[] = {dnnl_query_src_md, dnnl_query_weights_md,
                                           dnnl_query_dst_md};
    dnnl_primitive_attr_t attributes = NULL;
    dnnl_post_ops_t steps = NULL;
    bool good = !dnnl_primitive_attr_create(&attributes) && !dnnl_post_ops_create(&steps) &&
                (!key->accumulate || !APPEND_SUM(steps)) &&
                !dnnl_primitive_attr_set_post_ops(attributes, steps);
    dnnl_primitive_desc_t description = good ? describe(key, attributes, engine) : NULL;
    good = description != NULL;
    for (int i = 0; i < 3 && good; i++)
        good = !dnnl_memory_create(&entry->operands[i],
                                   dnnl_primitive_desc_query_md(description, queries[i], 0), engine,
                                   DNNL_MEMORY_NONE);
    if (good)
        dnnl_primitive_create(&entry->primitive, description);
    entry->key = *key;
    dnnl_primitive_desc_destroy(description);
    dnnl_post_ops_destroy(steps);
    dnnl_primitive_attr_destroy(attributes);
}

static prepared *find_or_prepare(gw_gemm_engine *engine, const gw_gemm *gemm) {
    const gw_matmul *p = &gemm->product;
    dnnl_dim_t a = (dnnl_dim_t)gemm->a_stride, b = (dnnl_dim_t)gemm->b_stride;
    shape key = {.sizes = {{p->m, p->k}, {p->k, p->n}, {p->m, p->n}},
                 .strides = {{p->a_transposed ? 1 : a, p->a_transposed ? a : 1},
                             {p->b_transposed ? 1 : b, p->b_transposed ? b : 1},
                             {(dnnl_dim_t)gemm->c_stride, 1}},
                 .c_is_float = p->c_is_float,
                 .accumulate = p->accumulate};
    for (size_t i = 0; i < engine->prepared_count && i < CACHED_SHAPES; i++)
        if (memcmp(&engine->cache[i].key, &key, sizeof key) == 0)
            return &engine->cache[i];
    prepared *entry = &engine->cache[engine->prepared_count++ % CACHED_SHAPES];
    discard(entry);
    prepare(entry, &key, engine->engine);
    return entry;
}

bool gw_gemm_bf16(gw_gemm_engine *engine, const gw_gemm *gemm) {
    prepared *entry = find_or_prepare(engine, gemm);
    if (!entry->primitive)
        return false;
    dnnl_memory_set_data_handle(entry->operands[0], (void *)gemm->product.a);
    dnnl_memory_set_data_handle(entry->operands[1], (void *)gemm->product.b);
    dnnl_memory_set_data_handle(entry->operands[2], gemm->product.c);
    dnnl_exec_arg_t arguments[] = {{DNNL_ARG_SRC, entry->operands[0]},
                                   {DNNL_ARG_WEIGHTS, entry->operands[1]},
                                   {DNNL_ARG_DST, entry->operands[2]}};
    return dnnl_primitive_execute(entry->primitive, engine->stream, 3, arguments) == dnnl_success &&
           dnnl_stream_wait(engine->stream) == dnnl_success;
}
