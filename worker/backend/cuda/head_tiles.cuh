/* Products of attention heads on tensor cores, for heads of up to W values.
 *
 * Each warp of a block owns a few rows, and keeps their results in registers. The rows that they
 * meet pass through shared memory, in two stages: one is being filled while the warps read the
 * other. Before and after that, a warp uses its part of the second stage to rearrange its own rows.
 */
#pragma once

#include "worker/backend/cuda/ptx.cuh"

/* Offsets within a sequence or a tile fit 32 bits, and wider ones would cost registers. */
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)

constexpr int TILE_WARPS = 4, TILE_THREADS = TILE_WARPS * WARP;

/* One head of one sequence. Beyond `count` rows and `width` columns, it reads as zeros. */
struct head_matrix {
    bf16 *values;
    uint32_t stride, count, width;
};

GW_DEVICE int lane() {
    return static_cast<int>(threadIdx.x % WARP);
}

GW_DEVICE int warp() {
    return static_cast<int>(threadIdx.x / WARP);
}

GW_DEVICE pack<float, 8> unpack(const words &pairs) {
    pack<float, 8> wide;
    EACH(i, 4) {
        wide.at[2 * i] = gw_bf16_to_float(static_cast<uint16_t>(pairs.at[i]));
        wide.at[2 * i + 1] = gw_bf16_to_float(static_cast<uint16_t>(pairs.at[i] >> 16));
    }
    return wide;
}

/* A warp's results: FRAGMENTS * 16 rows by COLUMNS. A lane holds two rows of each fragment, and in
 * those two of every eight columns. */
template <int FRAGMENTS, int COLUMNS> struct sums {
    static constexpr int ROWS_HELD = 2 * FRAGMENTS, COLUMNS_HELD = COLUMNS / 4;

    pack<float, 4> parts[FRAGMENTS][COLUMNS / 8];

    __device__ float &at(int r, int c) {
        return parts[r / 2][c / 2].at[r % 2 * 2 + c % 2];
    }
};

GW_DEVICE int held_row(int r) {
    return r * 8 + lane() / 4;
}

GW_DEVICE int held_column(int c) {
    return c / 2 * 8 + lane() % 4 * 2 + c % 2;
}

#define EACH_HELD(r, c, of) EACH(r, decltype(of)::ROWS_HELD) EACH(c, decltype(of)::COLUMNS_HELD)

template <int W> struct head_tiles {
    static constexpr int FRAGMENTS = 128 / W; /* as many as the registers have room for */
    static constexpr int WARP_ROWS = 16 * FRAGMENTS, BLOCK_ROWS = TILE_WARPS * WARP_ROWS;
    static constexpr int TILE_ROWS = BLOCK_ROWS / 2;
    static constexpr int STRIDE = W + 8; /* so that eight rows lie in different banks */
    static constexpr int TILE_VALUES = TILE_ROWS * STRIDE;
    static constexpr int LANES_ACROSS = W / 8, PIECES = WARP_ROWS * LANES_ACROSS / WARP;

    /* A stage has two tiles. Two floats for each row follow, and then the stored operands. */
    static constexpr size_t shared_bytes(int stored) {
        return (4 + 2 * stored) * TILE_VALUES * sizeof(bf16) + 2 * BLOCK_ROWS * sizeof(float);
    }

    GW_DEVICE bf16 *tile(uint32_t stage, int which) {
        return shared<bf16>() + (stage * 2 + which) * TILE_VALUES;
    }

    GW_DEVICE pack<float, 2> *row_notes() {
        return reinterpret_cast<pack<float, 2> *>(tile(2, 0));
    }

    GW_DEVICE bf16 *own_memory() {
        return tile(1, 0) + warp() * WARP_ROWS * STRIDE;
    }

    /* The whole block begins to copy a tile. */
    GW_DEVICE void fetch(bf16 *to, const head_matrix &from, uint32_t first) {
        constexpr int ROWS_AT_ONCE = TILE_THREADS / LANES_ACROSS;
        EACH(i, TILE_ROWS / ROWS_AT_ONCE) {
            uint32_t row = threadIdx.x / LANES_ACROSS + i * ROWS_AT_ONCE;
            bool exists = first + row < from.count && piece_column() < from.width;
            uint32_t at = exists ? (first + row) * from.stride + piece_column() : 0;
            copy_async(to + row * STRIDE + piece_column(), from.values + at, exists);
        }
    }

    /* Visits `turns` stages, of which the first has been fetched. */
    template <typename Fetch, typename Visit>
    GW_DEVICE void stream(uint32_t turns, Fetch fetch_turn, Visit visit_turn) {
        for (uint32_t turn = 0; turn < turns; turn++) {
            await_copies();
            __syncthreads();
            if (turn + 1 < turns)
                fetch_turn(turn + 1);
            visit_turn(turn);
        }
        __syncthreads();
    }

    /* A warp's rows as they move to and from the GPU's memory, in pieces of 16 bytes. */
    struct rows {
        words pieces[PIECES];
    };

    GW_DEVICE uint32_t piece_row(int piece) {
        return piece * (WARP / LANES_ACROSS) + lane() / LANES_ACROSS;
    }

    GW_DEVICE uint32_t piece_column() {
        return threadIdx.x % LANES_ACROSS * 8;
    }

    GW_DEVICE words *piece_in(const head_matrix &m, uint32_t first, int piece) {
        uint32_t row = first + piece_row(piece);
        return reinterpret_cast<words *>(m.values + (row * m.stride + piece_column()));
    }

    GW_DEVICE bool has_piece(const head_matrix &m, uint32_t first, int piece) {
        return first + piece_row(piece) < m.count && piece_column() < m.width;
    }

    GW_DEVICE rows read(const head_matrix &from, uint32_t first) {
        rows own = {};
        EACH(p, PIECES) {
            if (has_piece(from, first, p))
                own.pieces[p] = *piece_in(from, first, p);
        }
        return own;
    }

    GW_DEVICE void write(const head_matrix &to, uint32_t first, const rows &own) {
        EACH(p, PIECES) {
            if (has_piece(to, first, p))
                *piece_in(to, first, p) = own.pieces[p];
        }
    }

    GW_DEVICE words &piece_at(bf16 *memory, int piece) {
        return *reinterpret_cast<words *>(memory + piece_row(piece) * STRIDE + piece_column());
    }

    /* The same rows as the left side of products, in shared memory or in registers. */
    struct stored_operand {
        const bf16 *start;

        __device__ stored_operand(bf16 *memory, const rows &own)
            : start(memory + lane() % 16 * STRIDE + lane() / 16 * 8) {
            EACH(p, PIECES) piece_at(memory, p) = own.pieces[p];
            __syncwarp();
        }

        __device__ words part(int m, int k) const {
            return load_matrices(start + m * 16 * STRIDE + k * 16);
        }
    };

    struct held_operand {
        words parts[FRAGMENTS][W / 16];

        __device__ explicit held_operand(const rows &own) {
            stored_operand stored(own_memory(), own);
            EACH(m, FRAGMENTS) EACH(k, W / 16) parts[m][k] = stored.part(m, k);
            __syncwarp();
        }

        __device__ words part(int m, int k) const {
            return parts[m][k];
        }
    };

    GW_DEVICE bf16 *operand_memory(int index) {
        return reinterpret_cast<bf16 *>(row_notes() + BLOCK_ROWS) +
               (index * BLOCK_ROWS + warp() * WARP_ROWS) * STRIDE;
    }

    using results = sums<FRAGMENTS, W>;

    GW_DEVICE rows to_rows(results &from, float scale) {
        rows own;
        EACH(r, results::ROWS_HELD) EACH(pair, results::COLUMNS_HELD / 2) {
            *reinterpret_cast<uint32_t *>(own_memory() + held_row(r) * STRIDE +
                                          held_column(2 * pair)) =
                round_pair(from.at(r, 2 * pair) * scale, from.at(r, 2 * pair + 1) * scale);
        }
        __syncwarp();
        EACH(p, PIECES) own.pieces[p] = piece_at(own_memory(), p);
        __syncwarp();
        return own;
    }

    /* Adds a * b to the 16 columns of `c` from 16 * n on. */
    template <typename Sums>
    GW_DEVICE void multiply(Sums &c, int n, const words (&a)[FRAGMENTS], const words &b) {
        EACH(m, FRAGMENTS) {
            multiply_fragments(c.parts[m][2 * n], a[m], b.at[0], b.at[1]);
            multiply_fragments(c.parts[m][2 * n + 1], a[m], b.at[2], b.at[3]);
        }
    }

    /* The dot products of the warp's rows with N rows of a tile. */
    template <int N, typename Operand>
    GW_DEVICE sums<FRAGMENTS, N> dots(const Operand &left, const bf16 *others) {
        sums<FRAGMENTS, N> c = {};
        const bf16 *start = others + (lane() % 8 + lane() / 16 * 8) * STRIDE + lane() / 8 % 2 * 8;
        EACH(k, W / 16) {
            words a[FRAGMENTS];
            EACH(m, FRAGMENTS) a[m] = left.part(m, k);
            EACH(n, N / 16) multiply(c, n, a, load_matrices(start + n * 16 * STRIDE + k * 16));
        }
        return c;
    }

    /* Adds N rows of a tile to each of the warp's, by weights that are rounded to bf16. */
    template <int N>
    GW_DEVICE void add_weighted(results &c, const sums<FRAGMENTS, N> &weights, const bf16 *others) {
        const bf16 *start = others + lane() % 16 * STRIDE + lane() / 16 * 8;
        EACH(k, N / 16) {
            words a[FRAGMENTS];
            EACH(m, FRAGMENTS) EACH(i, 4) {
                const pack<float, 4> &part = weights.parts[m][2 * k + i / 2];
                a[m].at[i] = round_pair(part.at[i % 2 * 2], part.at[i % 2 * 2 + 1]);
            }
            EACH(n, W / 16)
            multiply(c, n, a, load_transposed_matrices(start + k * 16 * STRIDE + n * 16));
        }
    }
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
