/* Attention in bf16 whose scores never leave the registers, after FlashAttention-2.
 *
 * The backward pass computes the weights twice, in one kernel that owns queries and one that owns
 * keys. So every gradient is summed by one warp, in one order.
 *
 * Keys and values are read without their biases. The keys' moves all of a query's scores alike,
 * which the softmax undoes, and the values' passes through weights that add up to 1. After dropout
 * they do not, so the kernels that drop take inputs whose bias has been added. */
#include "worker/backend/cuda/fused_kernels.h"
#include "worker/backend/cuda/head_tiles.cuh"

/* Offsets within a sequence or a tile fit 32 bits, and wider ones would cost registers. */
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)

namespace {

constexpr float LOG2_E = 1.44269504F;
constexpr uint32_t GROUP = 64; /* heads whose keys and values fit the GPU's cache together */

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
constexpr bool IS_HOPPER = false;
#else
constexpr bool IS_HOPPER = true;
#endif

/* The rows of a tile that a warp meets at once, and the blocks that share a processor. Both are as
 * many as the registers have room for, which is more on Hopper. The bits depend on neither. */
template <int W, bool DROPS>
constexpr int BACKWARD_STEP = DROPS || (W == 64 && !IS_HOPPER) ? 16 : 32;
template <int W, bool DROPS> constexpr int FORWARD_BLOCKS = W == 128 && !DROPS && IS_HOPPER ? 3 : 2;

/* The rows of one head that a block owns. */
struct share {
    uint32_t sequence, head, first;
};

/* Blocks with much to do come first, within each group of heads. */
template <int ROWS>
GW_DEVICE share share_of(const gw_attention &a, uint32_t heads, size_t item, bool last_first) {
    uint32_t blocks = GW_DIVIDE_UP(a.context, ROWS), index = static_cast<uint32_t>(item);
    uint32_t start = index / (GROUP * blocks) * GROUP, within = index - start * blocks;
    uint32_t size = GW_MIN(a.sequences * heads - start, GROUP);
    uint32_t matrix = start + within % size, rank = within / size;
    return {matrix / heads, matrix % heads, (last_first ? blocks - 1 - rank : rank) * ROWS};
}

template <int ROWS> GW_SHARED size_t share_count(const gw_attention &a, uint32_t heads) {
    return static_cast<size_t>(a.sequences) * heads * GW_DIVIDE_UP(a.context, ROWS);
}

/* In a tensor whose rows have `heads` heads. */
GW_DEVICE head_matrix head_of(const gw_attention &a, const void *tensor, uint32_t heads,
                              uint32_t sequence, uint32_t head) {
    uint32_t stride = heads * a.head_width;
    size_t start = static_cast<size_t>(sequence) * a.context * stride + head * a.head_width;
    return {static_cast<bf16 *>(const_cast<void *>(tensor)) + start, stride, a.context,
            a.head_width};
}

GW_DEVICE head_matrix qkv_head(const gw_attention &a, const void *qkv, uint32_t sequence,
                               uint32_t head) {
    return head_of(a, qkv, a.heads + 2 * a.kv_heads, sequence, head);
}

GW_DEVICE uint32_t key_head(const gw_attention &a, uint32_t query_head) {
    return a.heads + query_head / (a.heads / a.kv_heads);
}

GW_DEVICE size_t matrix_of(const gw_attention &a, uint32_t sequence, uint32_t head) {
    return static_cast<size_t>(sequence) * a.heads + head;
}

/* A query sees the keys that lie less than this far before it. */
GW_DEVICE int reach(const gw_attention &a) {
    return static_cast<int>(a.window ? GW_MIN(a.window, a.context) : a.context);
}

GW_DEVICE float score_scale(const gw_attention &a) {
    return 1 / sqrtf(static_cast<float>(a.head_width));
}

/* How far QUERIES queries lie after KEYS keys. */
template <int QUERIES, int KEYS> struct meeting {
    int distance; /* of the first from the first */
    int reach;

    __device__ bool is_hidden() const {
        return distance + QUERIES - 1 < 0 || distance - (KEYS - 1) >= reach;
    }

    template <bool ROWS_ARE_QUERIES, typename Scores> __device__ void mask(Scores &scores) const {
        if (distance - (KEYS - 1) >= 0 && distance + QUERIES - 1 < reach)
            return;
        EACH(r, Scores::ROWS_HELD) EACH(c, Scores::COLUMNS_HELD) {
            int ahead = held_row(r) - held_column(c);
            if (static_cast<uint32_t>(distance + (ROWS_ARE_QUERIES ? ahead : -ahead)) >=
                static_cast<uint32_t>(reach))
                scores.at(r, c) = -INFINITY;
        }
    }
};

/* One head's dropout. */
template <bool DROPS> struct dropping {
    const gw_dropout &dropout;
    uint64_t mask;

    __device__ dropping(const gw_attention &a, uint32_t sequence, uint32_t head)
        : dropout(a.dropout), mask(DROPS ? gw_dropout_mask(&a.dropout, sequence, head) : 0) {
    }

    __device__ float factor(uint32_t query, uint32_t key) const {
        return DROPS ? gw_dropout_factor(&dropout, mask, query, key) : 1;
    }
};

/* This lane's piece of one head's bias. */
template <int W> GW_DEVICE pack<float, 8> bias_piece(const gw_attention &a, uint32_t head) {
    uint32_t column = head_tiles<W>::piece_column();
    return a.bias && column < a.head_width ? load<float, 8>(a.bias, head * a.head_width + column)
                                           : pack<float, 8>{};
}

template <int W>
GW_DEVICE typename head_tiles<W>::rows read_queries(const gw_attention &a, share s,
                                                    uint32_t first) {
    auto queries = head_tiles<W>::read(qkv_head(a, a.qkv, s.sequence, s.head), first);
    if (a.bias) {
        pack<float, 8> bias = bias_piece<W>(a, s.head);
        EACH(p, head_tiles<W>::PIECES) {
            pack<float, 8> sum = unpack(queries.pieces[p]);
            add_to(sum, bias);
            EACH(i, 4) queries.pieces[p].at[i] = round_pair(sum.at[2 * i], sum.at[2 * i + 1]);
        }
    }
    return queries;
}

/* The keys and values that a block of queries sees. */
template <int W> struct key_stream {
    using tiles = head_tiles<W>;

    head_matrix keys, values;
    uint32_t begin, turns;
    int reach;

    __device__ key_stream(const gw_attention &a, share s)
        : keys(qkv_head(a, a.qkv, s.sequence, key_head(a, s.head))),
          values(qkv_head(a, a.qkv, s.sequence, key_head(a, s.head) + a.kv_heads)),
          reach(::reach(a)) {
        begin =
            GW_MAX(static_cast<int>(s.first) + 1 - reach, 0) / tiles::TILE_ROWS * tiles::TILE_ROWS;
        turns =
            GW_DIVIDE_UP(GW_MIN(s.first + tiles::BLOCK_ROWS, a.context) - begin, tiles::TILE_ROWS);
        fetch(0);
    }

    __device__ void fetch(uint32_t turn) const {
        tiles::fetch(tiles::tile(turn % 2, 0), keys, begin + turn * tiles::TILE_ROWS);
        tiles::fetch(tiles::tile(turn % 2, 1), values, begin + turn * tiles::TILE_ROWS);
    }

    /* Calls visit(scores, first key, keys, values) for STEP keys at a time. */
    template <int STEP, typename Visit>
    __device__ void score(const typename tiles::held_operand &queries, uint32_t first,
                          Visit visit) {
        auto visit_turn = [&](uint32_t turn) {
#pragma unroll 1
            for (int row = 0; row < tiles::TILE_ROWS; row += STEP) {
                meeting<tiles::WARP_ROWS, STEP> pairs = {
                    static_cast<int>(first - begin - turn * tiles::TILE_ROWS) - row, reach};
                if (pairs.is_hidden())
                    continue;
                const bf16 *met = tiles::tile(turn % 2, 0) + row * tiles::STRIDE;
                auto scores = tiles::template dots<STEP>(queries, met);
                pairs.template mask<true>(scores);
                visit(scores, begin + turn * tiles::TILE_ROWS + row, met, met + tiles::TILE_VALUES);
            }
        };
        tiles::stream(
            turns, [&](uint32_t turn) { fetch(turn); }, visit_turn);
    }
};

/* Over the four lanes that hold a row. */
template <typename Combine> GW_DEVICE float across_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

template <int W, bool DROPS>
__global__ void __launch_bounds__(TILE_THREADS, (FORWARD_BLOCKS<W, DROPS>)) attend(gw_attention a) {
    using tiles = head_tiles<W>;
    using results = typename tiles::results;
    constexpr int STEP = DROPS ? 32 : tiles::TILE_ROWS;
    using weights = sums<tiles::FRAGMENTS, STEP>;
    float scale = score_scale(a) * LOG2_E;
    BY_BLOCK(item, share_count<tiles::BLOCK_ROWS>(a, a.heads)) {
        share s = share_of<tiles::BLOCK_ROWS>(a, a.heads, item, true);
        uint32_t first = s.first + warp() * tiles::WARP_ROWS;
        key_stream<W> seen(a, s);
        dropping<DROPS> drop(a, s.sequence, s.head);
        typename tiles::held_operand queries(read_queries<W>(a, s, first));

        /* The tops begin finite, since a row's first keys may all be outside its window. */
        results out = {};
        float tops[results::ROWS_HELD], totals[results::ROWS_HELD] = {};
        EACH(r, results::ROWS_HELD) tops[r] = -1e30F;
        seen.template score<STEP>(
            queries, first, [&](weights &w, uint32_t key, const bf16 *, const bf16 *values) {
                EACH(r, results::ROWS_HELD) {
                    float top = w.at(r, 0);
                    EACH(c, weights::COLUMNS_HELD) top = fmaxf(top, w.at(r, c));
                    top = across_row(top, [](float x, float y) { return fmaxf(x, y); });
                    top = fmaxf(top * scale, tops[r]);
                    float factor = power_of_two(tops[r] - top);
                    tops[r] = top;
                    totals[r] *= factor;
                    EACH(c, results::COLUMNS_HELD) out.at(r, c) *= factor;
                    EACH(c, weights::COLUMNS_HELD) {
                        w.at(r, c) = power_of_two(w.at(r, c) * scale - top);
                        totals[r] += w.at(r, c);
                        w.at(r, c) *= drop.factor(first + held_row(r), key + held_column(c));
                    }
                }
                tiles::add_weighted(out, w, values);
            });

        EACH(r, results::ROWS_HELD) {
            float total = across_row(totals[r], [](float x, float y) { return x + y; });
            float inverse = 1 / total;
            EACH(c, results::COLUMNS_HELD) out.at(r, c) *= inverse;
            uint32_t query = first + held_row(r);
            if (query < a.context && lane() % 4 == 0)
                a.log_sums[matrix_of(a, s.sequence, s.head) * a.context + query] =
                    tops[r] + log2f(total);
        }
        uint32_t value_column = (key_head(a, s.head) + a.kv_heads) * a.head_width;
        EACH(c, results::COLUMNS_HELD) {
            if (a.bias && static_cast<uint32_t>(held_column(c)) < a.head_width) {
                float bias = a.bias[value_column + held_column(c)];
                EACH(r, results::ROWS_HELD) out.at(r, c) += bias;
            }
        }
        tiles::write(head_of(a, a.out, a.heads, s.sequence, s.head), first, tiles::to_rows(out, 1));
    }
}

/* Writes one head of d_qkv, and the sums of its columns as one band for the bias. */
template <int W>
GW_DEVICE void write_gradient(const gw_attention &a, const gw_fused_gradients &g, uint32_t sequence,
                              uint32_t head, uint32_t first,
                              const typename head_tiles<W>::rows &rows) {
    using tiles = head_tiles<W>;
    head_matrix to = qkv_head(a, g.d_qkv, sequence, head);
    tiles::write(to, first, rows);
    if (!g.band_sums || first >= a.context)
        return;
    pack<float, 8> sum = {};
    EACH(p, tiles::PIECES) {
        if (tiles::has_piece(to, first, p))
            add_to(sum, unpack(rows.pieces[p]));
    }
    for (unsigned distance = tiles::LANES_ACROSS; distance < WARP; distance *= 2)
        EACH(i, 8) sum.at[i] += __shfl_xor_sync(ALL_LANES, sum.at[i], distance);
    size_t band = static_cast<size_t>(sequence) * GW_DIVIDE_UP(a.context, tiles::WARP_ROWS) +
                  first / tiles::WARP_ROWS;
    if (lane() < tiles::LANES_ACROSS && tiles::piece_column() < a.head_width)
        store<float>(g.band_sums, band * to.stride + head * a.head_width + tiles::piece_column(),
                     sum);
}

/* A query's note: the logarithm of its softmax's sum, and the mean of its weights' gradients. */
using note = pack<float, 2>;

GW_DEVICE note *notes_of(const gw_attention &a, const gw_fused_gradients &g, uint32_t sequence,
                         uint32_t head) {
    return reinterpret_cast<note *>(g.notes) + matrix_of(a, sequence, head) * gw_noted_rows(&a);
}

/* Leaves the warp's notes in shared memory, and in `g` for the next kernel. */
template <int W>
GW_DEVICE void take_notes(const gw_attention &a, const gw_fused_gradients &g, share s,
                          uint32_t first, const typename head_tiles<W>::rows &d_out) {
    using tiles = head_tiles<W>;
    auto out = tiles::read(head_of(a, a.out, a.heads, s.sequence, s.head), first);
    pack<float, 8> bias = bias_piece<W>(a, key_head(a, s.head) + a.kv_heads);
    note *own = tiles::row_notes() + warp() * tiles::WARP_ROWS;
    uint32_t query = first + lane();
    float log_sum = lane() < tiles::WARP_ROWS && query < a.context
                        ? a.log_sums[matrix_of(a, s.sequence, s.head) * a.context + query]
                        : 0;
    EACH(p, tiles::PIECES) {
        pack<float, 8> value = unpack(out.pieces[p]), d = unpack(d_out.pieces[p]);
        float dot = 0;
        EACH(i, 8) dot += (value.at[i] - bias.at[i]) * d.at[i];
        for (unsigned distance = 1; distance < tiles::LANES_ACROSS; distance *= 2)
            dot += __shfl_xor_sync(ALL_LANES, dot, distance);
        if (tiles::piece_column() == 0)
            own[tiles::piece_row(p)].at[1] = dot;
    }
    __syncwarp();
    if (lane() < tiles::WARP_ROWS) {
        own[lane()].at[0] = log_sum;
        notes_of(a, g, s.sequence, s.head)[query] = own[lane()];
    }
    __syncwarp();
}

template <int W, bool DROPS>
__global__ void __launch_bounds__(TILE_THREADS, 2)
    query_gradients(gw_attention a, gw_fused_gradients g) {
    using tiles = head_tiles<W>;
    constexpr int STEP = BACKWARD_STEP<W, DROPS>;
    using weights = sums<tiles::FRAGMENTS, STEP>;
    float scale = score_scale(a) * LOG2_E;
    BY_BLOCK(item, share_count<tiles::BLOCK_ROWS>(a, a.heads)) {
        share s = share_of<tiles::BLOCK_ROWS>(a, a.heads, item, true);
        uint32_t first = s.first + warp() * tiles::WARP_ROWS;
        key_stream<W> seen(a, s);
        dropping<DROPS> drop(a, s.sequence, s.head);
        auto d_out_rows = tiles::read(head_of(a, g.d_out, a.heads, s.sequence, s.head), first);
        auto query_rows = read_queries<W>(a, s, first);
        take_notes<W>(a, g, s, first, d_out_rows);
        if (a.bias)
            tiles::write(head_of(a, g.biased_queries, a.heads, s.sequence, s.head), first,
                         query_rows);
        typename tiles::held_operand queries(query_rows);
        typename tiles::held_operand d_out(d_out_rows);
        note notes[weights::ROWS_HELD];
        EACH(r, weights::ROWS_HELD)
        notes[r] = tiles::row_notes()[warp() * tiles::WARP_ROWS + held_row(r)];

        typename tiles::results d_queries = {};
        seen.template score<STEP>(
            queries, first, [&](weights &w, uint32_t key, const bf16 *keys, const bf16 *values) {
                weights d = tiles::template dots<STEP>(d_out, values);
                EACH_HELD(r, c, d) {
                    float kept = drop.factor(first + held_row(r), key + held_column(c));
                    d.at(r, c) = (d.at(r, c) * kept - notes[r].at[1]) *
                                 power_of_two(w.at(r, c) * scale - notes[r].at[0]);
                }
                tiles::add_weighted(d_queries, d, keys);
            });
        write_gradient<W>(a, g, s.sequence, s.head, first,
                          tiles::to_rows(d_queries, score_scale(a)));
    }
}

/* A block meets the queries of each head that its keys serve, one head after another. Queries
 * beyond the context need no mask, as their gradients and means are 0. */
template <int W, bool DROPS>
__global__ void __launch_bounds__(TILE_THREADS, 2)
    key_gradients(gw_attention a, gw_fused_gradients g) {
    using tiles = head_tiles<W>;
    float scale = score_scale(a) * LOG2_E;
    constexpr int STEP = BACKWARD_STEP<W, DROPS>;
    uint32_t served = a.heads / a.kv_heads;
    BY_BLOCK(item, share_count<tiles::BLOCK_ROWS>(a, a.kv_heads)) {
        share s = share_of<tiles::BLOCK_ROWS>(a, a.kv_heads, item, false);
        uint32_t end = GW_MIN(s.first + tiles::BLOCK_ROWS - 1 + reach(a), a.context);
        uint32_t head_turns = GW_DIVIDE_UP(end - s.first, tiles::TILE_ROWS);
        auto fetch = [&](uint32_t turn) {
            uint32_t head = s.head * served + turn / head_turns;
            uint32_t query = s.first + turn % head_turns * tiles::TILE_ROWS;
            tiles::fetch(tiles::tile(turn % 2, 0),
                         a.bias ? head_of(a, g.biased_queries, a.heads, s.sequence, head)
                                : qkv_head(a, a.qkv, s.sequence, head),
                         query);
            tiles::fetch(tiles::tile(turn % 2, 1), head_of(a, g.d_out, a.heads, s.sequence, head),
                         query);
            if (threadIdx.x * 2 < tiles::TILE_ROWS)
                copy_async(tiles::row_notes() + turn % 2 * tiles::TILE_ROWS + threadIdx.x * 2,
                           notes_of(a, g, s.sequence, head) + query + threadIdx.x * 2, true);
        };
        fetch(0);
        uint32_t first = s.first + warp() * tiles::WARP_ROWS;
        uint32_t own_keys = a.heads + s.head, own_values = own_keys + a.kv_heads;
        auto key_rows = tiles::read(qkv_head(a, a.qkv, s.sequence, own_keys), first);
        auto value_rows = tiles::read(qkv_head(a, a.qkv, s.sequence, own_values), first);
        typename tiles::stored_operand keys(tiles::operand_memory(1), key_rows);
        typename tiles::stored_operand values(tiles::operand_memory(0), value_rows);

        typename tiles::results d_keys = {}, d_values = {};
        tiles::stream(served * head_turns, fetch, [&](uint32_t turn) {
            uint32_t query = s.first + turn % head_turns * tiles::TILE_ROWS;
            dropping<DROPS> drop(a, s.sequence, s.head * served + turn / head_turns);
#pragma unroll 1
            for (int row = 0; row < tiles::TILE_ROWS; row += STEP) {
                meeting<STEP, tiles::WARP_ROWS> pairs = {static_cast<int>(query - first) + row,
                                                         reach(a)};
                if (pairs.is_hidden())
                    continue;
                const bf16 *queries = tiles::tile(turn % 2, 0) + row * tiles::STRIDE;
                const bf16 *d_out = queries + tiles::TILE_VALUES;
                const note *notes = tiles::row_notes() + turn % 2 * tiles::TILE_ROWS + row;
                auto w = tiles::template dots<STEP>(keys, queries);
                pairs.template mask<false>(w);
                auto d = tiles::template dots<STEP>(values, d_out);
                EACH_HELD(r, c, w) {
                    note of_query = notes[held_column(c)];
                    float weight = power_of_two(w.at(r, c) * scale - of_query.at[0]);
                    float kept = drop.factor(query + row + held_column(c), first + held_row(r));
                    d.at(r, c) = (d.at(r, c) * kept - of_query.at[1]) * weight;
                    w.at(r, c) = weight * kept;
                }
                tiles::add_weighted(d_values, w, d_out);
                tiles::add_weighted(d_keys, d, queries);
            }
        });
        write_gradient<W>(a, g, s.sequence, own_keys, first,
                          tiles::to_rows(d_keys, score_scale(a)));
        write_gradient<W>(a, g, s.sequence, own_values, first, tiles::to_rows(d_values, 1));
    }
}

template <int W> geometry for_heads(const gw_attention &a, uint32_t heads, int stored) {
    return {share_count<head_tiles<W>::BLOCK_ROWS>(a, heads), TILE_THREADS,
            head_tiles<W>::shared_bytes(stored)};
}

template <int W, bool DROPS> cudaError_t forward(gw_queue queue, gw_attention a) {
    return launch(queue, for_heads<W>(a, a.heads, 0), attend<W, DROPS>, a);
}

template <int W, bool DROPS>
cudaError_t backward(gw_queue queue, gw_attention a, gw_fused_gradients g) {
    CUDA_TRY(launch(queue, for_heads<W>(a, a.heads, 0), query_gradients<W, DROPS>, a, g));
    return launch(queue, for_heads<W>(a, a.kv_heads, 2), key_gradients<W, DROPS>, a, g);
}

bool is_narrow(const gw_attention &a) {
    return a.head_width <= 64;
}

#define FOR_SHAPE(pass, a)                                                                         \
    ((a).dropout.threshold ? (is_narrow(a) ? pass<64, true> : pass<128, true>)                     \
                           : (is_narrow(a) ? pass<64, false> : pass<128, false>))

GW_SHARED size_t qkv_packs(const gw_attention &a) {
    return static_cast<size_t>(a.sequences) * a.context * gw_qkv_width(&a) / 8;
}

__global__ void add_bias(gw_attention a, void *sums) {
    BY_THREAD(item, qkv_packs(a)) {
        auto values = load<bf16, 8>(a.qkv, item * 8);
        add_to(values, load<float, 8>(a.bias, item * 8 % gw_qkv_width(&a)));
        store<bf16>(sums, item * 8, values);
    }
}

} // namespace

size_t gw_fused_band_count(const gw_attention *a) {
    uint32_t rows = is_narrow(*a) ? head_tiles<64>::WARP_ROWS : head_tiles<128>::WARP_ROWS;
    return static_cast<size_t>(a->sequences) * GW_DIVIDE_UP(a->context, rows);
}

cudaError_t gw_kernel_add_qkv_bias(gw_queue queue, gw_attention a, void *sums) {
    return launch(queue, for_threads(qkv_packs(a)), add_bias, a, sums);
}

cudaError_t gw_kernel_fused_attention(gw_queue queue, gw_attention a) {
    return FOR_SHAPE(forward, a)(queue, a);
}

cudaError_t gw_kernel_fused_attention_backward(gw_queue queue, gw_attention a,
                                               gw_fused_gradients gradients) {
    return FOR_SHAPE(backward, a)(queue, a, gradients);
}

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
