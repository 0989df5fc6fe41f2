#include "common/base/floats.h"
#include "common/base/random.h"
#include "tests/support/check.h"
#include "worker/backend/cpu/cpu.h"
#include "worker/model/decoder_state.h"
#include "worker/model/generator.h"

enum {
    LAYERS = 3,
    VOCAB = 61,
    CONTEXT = 150, /* more than two of a generator's passes */
    TENSOR_LIMIT = 128,
    VALUE_LIMIT = 65536
};

static const gw_model_shape gpt2 = {LAYERS, 2, 10, 33, VOCAB, CONTEXT, 1e-5F},
                            llama = {LAYERS,
                                     4,
                                     10,
                                     33,
                                     VOCAB,
                                     CONTEXT,
                                     1e-5F,
                                     GW_FAMILY_LLAMA,
                                     .kv_heads = 2,
                                     .head_width = 6,
                                     .has_own_head = true,
                                     .rope_theta = 100},
                            mixtral = {LAYERS,
                                       2,
                                       10,
                                       33,
                                       VOCAB,
                                       CONTEXT,
                                       1e-5F,
                                       GW_FAMILY_MIXTRAL,
                                       .kv_heads = 1,
                                       .head_width = 4,
                                       .experts = 7,
                                       .experts_per_token = 2,
                                       .rope_theta = 1e4};
static const gw_model_shape qwen2 = {LAYERS,
                                     2,
                                     10,
                                     33,
                                     VOCAB,
                                     CONTEXT,
                                     1e-5F,
                                     GW_FAMILY_QWEN2,
                                     .kv_heads = 1,
                                     .head_width = 6,
                                     .rope_theta = 100,
                                     .window = 7,
                                     .full_layers = 1};
static const gw_model_shape qwen3 = {LAYERS,
                                     2,
                                     10,
                                     33,
                                     VOCAB,
                                     CONTEXT,
                                     1e-5F,
                                     GW_FAMILY_QWEN3,
                                     .kv_heads = 1,
                                     .head_width = 6,
                                     .rope_theta = 100,
                                     .window = 70};
static const gw_model_shape *const families[] = {&gpt2, &llama, &mixtral, &qwen2, &qwen3};

static gw_device *device;
static gw_device_table table;
static const gw_device_table *real;
static gw_parameters parameters;
static gw_decoder *decoder;
static uint32_t tokens[CONTEXT + 1];
static float weights[VALUE_LIMIT], gradients[VALUE_LIMIT];
static uint16_t bf16_weights[VALUE_LIMIT];
static double loss_sum;

int set_up(void **state) {
    assert_ok(gw_cpu_create(1, &device, &error));
    real = device->table;
    table = *real;
    device->table = &table;
    for (size_t i = 0; i < GW_COUNT(tokens); i++)
        tokens[i] = (uint32_t)(gw_random(2, i) % VOCAB);
    return 0;
}

static void drop_model(void) {
    gw_decoder_destroy(decoder);
    decoder = NULL;
    gw_parameters_free(&parameters);
}

int tear_down(void **state) {
    drop_model();
    assert_int_equal(gw_pool_measure(device->memory).in_use_bytes, 0);
    gw_device_destroy(device);
    return 0;
}

/* Returns a forward pass. The weights are large, so that every position matters. */
static gw_pass build_model(const gw_model_shape *shape, uint32_t context) {
    drop_model();
    assert_ok(gw_parameters_init(&parameters, shape, &error));
    assert_true(parameters.values <= VALUE_LIMIT && parameters.tensor_count <= TENSOR_LIMIT);
    for (size_t i = 0; i < VALUE_LIMIT; i++) {
        weights[i] = 2 * (float)gw_random_unit(1, i) - 1;
        bf16_weights[i] = gw_bf16_from_float(weights[i]);
    }
    assert_ok(gw_decoder_create(device, &parameters, context, GW_KEEP_ALL, &decoder, &error));
    return (gw_pass){.tokens = {tokens, 1, context},
                     .weights = weights,
                     .product_weights =
                         device->precision == GW_BF16 ? (void *)bf16_weights : weights,
                     .loss_sum = &loss_sum,
                     .gradient_scale = 1};
}

static unsigned attentions, attentions_before[TENSOR_LIMIT];
static uint32_t unannounced;
static float as_announced[VALUE_LIMIT];

static void count_attention(gw_device *own, const gw_attention *attention, const void *d_out,
                            void *d_qkv, float *d_bias) {
    attentions++;
    real->attention_backward(own, attention, d_out, d_qkv, d_bias);
}

static void note_ready(void *context, uint32_t tensor) {
    const gw_parameter *ready = &parameters.tensors[tensor];
    assert_int_equal(tensor, --unannounced);
    attentions_before[tensor] = attentions;
    memcpy(as_announced + ready->offset, gradients + ready->offset, ready->count * sizeof(float));
}

TEST(each_gradient_is_announced_when_it_is_final_and_while_the_layers_below_are_still_to_run) {
    table.attention_backward = count_attention;
    for (size_t family = 0; family < GW_COUNT(families); family++) {
        gw_pass pass = build_model(families[family], 2);
        pass.gradients = gradients;
        pass.gradient_ready = note_ready;
        unannounced = parameters.tensor_count;
        gw_decoder_run(decoder, &pass);
        assert_int_equal(unannounced, 0);
        for (uint32_t i = 0; i < parameters.tensor_count; i++) {
            const gw_parameter *tensor = &parameters.tensors[i];
            assert_memory_equal(as_announced + tensor->offset, gradients + tensor->offset,
                                tensor->count * sizeof(float));
        }
        for (uint32_t layer = 0; layer < LAYERS; layer++) {
            const gw_block_tensors *block = &parameters.blocks[layer];
            assert_int_equal(attentions - attentions_before[block->attention_norm], layer);
            assert_int_equal(attentions - attentions_before[block->mlp_norm], layer + 1);
        }
    }
}

TEST(recomputing_activations_changes_no_bit_of_the_gradient) {
    static float expected[VALUE_LIMIT];
    for (size_t variant = 0; variant < 4 * GW_COUNT(families); variant++) {
        gw_model_shape shape = *families[variant / 4];
        device->precision = variant % 2 ? GW_BF16 : GW_FP32;
        if (variant / 2 % 2)
            shape.dropout = (gw_dropout_rates){0.1, 0.2, 0.3};
        gw_pass pass = build_model(&shape, CONTEXT);
        pass.gradients = expected;
        gw_decoder_run(decoder, &pass);
        gw_decoder_destroy(decoder);
        assert_ok(
            gw_decoder_create(device, &parameters, CONTEXT, GW_KEEP_INPUTS, &decoder, &error));
        pass.gradients = memcpy(gradients, expected, sizeof expected); /* for the gaps */
        for (uint32_t i = 0; i < parameters.tensor_count; i++)
            gradients[parameters.tensors[i].offset] = NAN;
        gw_decoder_run(decoder, &pass);
        assert_memory_equal(gradients, expected, parameters.values * sizeof(float));
    }
}

TEST(logits_in_spans_give_the_loss_and_the_gradient_of_whole_ones) {
    static float expected[VALUE_LIMIT];
    for (size_t family = 0; family < GW_COUNT(families); family++) {
        gw_pass pass = build_model(families[family], CONTEXT);
        pass.gradient_scale = 1.0F / CONTEXT;
        pass.gradients = expected;
        loss_sum = 0;
        gw_decoder_run(decoder, &pass);
        double expected_loss = loss_sum;
        decoder->logit_rows = 64;
        pass.gradients = memcpy(gradients, expected, sizeof expected);
        loss_sum = 0;
        gw_decoder_run(decoder, &pass);
        assert_near(loss_sum, expected_loss, 1e-3);
        for (size_t i = 0; i < parameters.values; i++)
            assert_near(gradients[i], expected[i], 1e-4);
    }
    const gw_model_shape wide = {.vocab = 151936};
    assert_int_equal(gw_logit_rows(&wide, 131072), 6912); /* the most whole tiles in 2^30 */
}

TEST(an_expert_without_a_token_gets_a_gradient_of_zero_and_keeps_what_it_has_accumulated) {
    gw_pass pass = build_model(&mixtral, 1);
    pass.gradients = gradients;
    for (int accumulate = 0; accumulate < 2; accumulate++) {
        for (size_t i = 0; i < VALUE_LIMIT; i++)
            gradients[i] = 3;
        pass.accumulate = accumulate;
        gw_decoder_run(decoder, &pass);
        unsigned idle = 0;
        for (uint32_t i = 0; i < parameters.tensor_count; i++) {
            const gw_parameter *tensor = &parameters.tensors[i];
            bool is_idle = strstr(tensor->name, ".experts.");
            for (size_t at = 0; at < tensor->count; at++)
                is_idle &= gradients[tensor->offset + at] == (accumulate ? 3.0F : 0.0F);
            idle += is_idle;
        }
        assert_int_equal(idle, LAYERS * (7 - 2) * 3);
    }
}

TEST(a_router_that_gives_nans_spoils_the_loss_and_nothing_else) {
    gw_pass pass = build_model(&mixtral, CONTEXT);
    pass.gradients = gradients;
    weights[parameters.tensors[parameters.blocks[0].router.tensor].offset] = NAN;
    loss_sum = 0;
    gw_decoder_run(decoder, &pass);
    assert_ok(gw_device_finish(device, &error));
    assert_true(isnan(loss_sum));
}

static void fail_to_route(gw_device *own, const gw_routing *routing) {
    memset(routing->choices, 0x7f, sizeof(uint32_t) * routing->rows * routing->chosen);
    gw_device_note_fault(own, &(gw_error){GW_FAILED, "the device fell over"});
}

TEST(a_fault_that_the_router_meets_is_kept_for_the_next_wait) {
    gw_pass pass = build_model(&mixtral, CONTEXT);
    pass.gradients = gradients;
    table.route = fail_to_route;
    gw_decoder_run(decoder, &pass);
    assert_fails(gw_device_finish(device, &error), GW_FAILED, "the device fell over");
}

static float whole_pass_logits[CONTEXT][VOCAB];

static void keep_logits(gw_device *own, const gw_cross_entropy *loss) {
    for (size_t row = 0; row < CONTEXT; row++)
        for (size_t i = 0, at = row * loss->padded_vocab; i < VOCAB; i++, at++)
            whole_pass_logits[row][i] = own->precision == GW_BF16
                                            ? gw_bf16_to_float(((uint16_t *)loss->logits)[at])
                                            : ((float *)loss->logits)[at];
}

/* The logits are up to about 5. */
static void assert_generator_follows_a_whole_pass(const gw_model_shape *shape, double tolerance) {
    static const uint32_t pieces[][8] = {{1, 1, 1, 64, 1, 65, 16, 1}, {CONTEXT}};
    gw_generator *generator;
    float logits[VOCAB];
    gw_pass pass = build_model(shape, CONTEXT);
    table.cross_entropy = keep_logits;
    gw_decoder_run(decoder, &pass);
    assert_ok(gw_generator_create(device, &parameters, pass.weights, pass.product_weights, CONTEXT,
                                  &generator, &error));
    for (size_t way = 0; way < GW_COUNT(pieces); way++) {
        for (uint32_t known = 0, piece = 0; known < CONTEXT; piece++) {
            assert_ok(
                gw_generator_extend(generator, tokens + known, pieces[way][piece], logits, &error));
            known += pieces[way][piece];
            for (size_t i = 0; i < VOCAB; i++)
                assert_near(logits[i], whole_pass_logits[known - 1][i], tolerance);
        }
        gw_generator_reset(generator);
    }
    gw_generator_destroy(generator);
}

TEST(a_generator_gives_the_logits_of_a_whole_pass_however_its_tokens_come) {
    for (size_t family = 0; family < GW_COUNT(families); family++) {
        device->precision = GW_FP32;
        assert_generator_follows_a_whole_pass(families[family], 1e-4);
        device->precision = GW_BF16;
        assert_generator_follows_a_whole_pass(families[family], 0.1);
    }
}

TEST(a_generator_refuses_what_it_has_no_room_or_no_embedding_for) {
    gw_generator *generator;
    float logits[VOCAB];
    build_model(&gpt2, 1);
    assert_fails(
        gw_generator_create(device, &parameters, weights, weights, CONTEXT + 1, &generator, &error),
        GW_INVALID, "only 150 positions");
    assert_ok(gw_generator_create(device, &parameters, weights, weights, 3, &generator, &error));
    assert_ok(gw_generator_extend(generator, tokens, 2, logits, &error));
    assert_fails(gw_generator_extend(generator, tokens, 2, logits, &error), GW_INVALID,
                 "room for 1 more");
    assert_fails(gw_generator_extend(generator, tokens, 0, logits, &error), GW_INVALID, "no token");
    assert_fails(gw_generator_extend(generator, &(uint32_t){VOCAB}, 1, logits, &error), GW_INVALID,
                 "token 61 is outside");
    assert_ok(gw_generator_extend(generator, tokens, 1, logits, &error));
    gw_generator_destroy(generator);
}

#define assert_refused(good, change, words)                                                        \
    do {                                                                                           \
        gw_model_shape shape = good;                                                               \
        shape.change;                                                                              \
        assert_fails(gw_model_shape_check(&shape, &error), GW_INVALID, words);                     \
    } while (0)

TEST(a_bad_shape_is_refused_by_name) {
    assert_refused(gpt2, heads = 0, "heads must be from 1");
    assert_refused(gpt2, heads = 3, "3 heads do not divide the width of 10");
    assert_refused(gpt2, has_own_head = true, "gpt2 has no");
    assert_refused(llama, kv_heads = 0, "kv_heads must be from 1");
    assert_refused(llama, kv_heads = 3, "3 kv_heads do not divide the 4 heads");
    assert_refused(llama, head_width = 5, "even head width");
    assert_refused(llama, head_width = 1 << 22, "heads times their width");
    assert_refused(llama, rope_theta = NAN, "rope_theta");
    assert_refused(llama, norm_epsilon = -1, "epsilon");
    assert_refused(llama, experts = 2, "only a mixtral");
    assert_refused(mixtral, experts = 0, "experts must be from 1");
    assert_refused(mixtral, experts_per_token = 8, "experts_per_token must be from 1 to the 7");
    assert_refused(mixtral, experts = 10000, "lower its layers or experts");
}
