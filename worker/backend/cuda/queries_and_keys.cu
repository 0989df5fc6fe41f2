/* What happens to queries and keys on their way to attention: norms over each head, and rotary
 * positions. */
#include "worker/backend/cuda/common.cuh"

namespace {

GW_SHARED size_t row_count(const gw_attention &a) {
    return static_cast<size_t>(a.sequences) * a.context;
}

/* With a bias, the value heads take part too. */
GW_SHARED uint32_t touched_heads(const gw_attention &a, const gw_rotation &r) {
    return a.heads + (r.bias ? 2 : 1) * a.kv_heads;
}

template <int N> struct points { pack<float, N> x, y; };

/* Turns N points of one head in place, and returns them. */
template <typename T, int N>
GW_DEVICE points<N> turn(const gw_attention &a, const gw_rotation &r, uint32_t row, uint32_t head,
                         uint32_t pair) {
    uint32_t pairs = a.head_width / 2, column = head * a.head_width + pair;
    size_t at = static_cast<size_t>(row) * gw_qkv_width(&a) + column;
    auto x = load<T, N>(a.qkv, at), y = load<T, N>(a.qkv, at + pairs);
    if (r.bias && !r.backward) {
        add_to(x, load<float, N>(r.bias, column));
        add_to(y, load<float, N>(r.bias, column + pairs));
    }
    if (head < a.heads + a.kv_heads) {
        size_t angle = static_cast<size_t>(row % a.context) * a.head_width + pair;
        auto cosines = load<float, N>(r.table, angle),
             sines = load<float, N>(r.table, angle + pairs);
        EACH(i, N) {
            float old_x = x.at[i], sine = r.backward ? -sines.at[i] : sines.at[i];
            x.at[i] = old_x * cosines.at[i] - y.at[i] * sine;
            y.at[i] = y.at[i] * cosines.at[i] + old_x * sine;
        }
    }
    store<T>(a.qkv, at, x);
    store<T>(a.qkv, at + pairs, y);
    return {x, y};
}

template <typename T, int N> __global__ void rotate(gw_attention a, gw_rotation r) {
    uint32_t packs = a.head_width / 2 / N, row_packs = touched_heads(a, r) * packs;
    BY_THREAD(item, row_count(a) * row_packs) {
        auto within_row = static_cast<uint32_t>(item % row_packs);
        turn<T, N>(a, r, static_cast<uint32_t>(item / row_packs), within_row / packs,
                   within_row % packs * N);
    }
}

/* A thread goes down one pack of points within a band, and adds them up for the bias. */
template <typename T, int N>
__global__ void rotate_and_sum(gw_attention a, gw_rotation r, float *band_sums) {
    uint32_t pairs = a.head_width / 2, packs = pairs / N, row_packs = touched_heads(a, r) * packs;
    BY_THREAD(item, gw_band_count(row_count(a)) * row_packs) {
        size_t band = item / row_packs;
        auto first = static_cast<uint32_t>(band * GW_BAND_ROWS);
        auto within_row = static_cast<uint32_t>(item % row_packs);
        uint32_t head = within_row / packs, pair = within_row % packs * N;
        points<N> sums = {};
        for (uint32_t row = first; row < GW_MIN(first + GW_BAND_ROWS, row_count(a)); row++) {
            points<N> turned = turn<T, N>(a, r, row, head, pair);
            add_to(sums.x, turned.x);
            add_to(sums.y, turned.y);
        }
        size_t at = band * gw_qkv_width(&a) + (head * a.head_width + pair);
        store<float>(band_sums, at, sums.x);
        store<float>(band_sums, at + pairs, sums.y);
    }
}

/* So many lanes share a head, which is too narrow for a whole warp's wide accesses. */
constexpr unsigned TEAM = 8;

GW_DEVICE float team_sum(float value) {
    for (unsigned distance = TEAM / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

/* Over all rows. */
GW_SHARED size_t normed_heads(const gw_attention &a) {
    return row_count(a) * (a.heads + a.kv_heads);
}

GW_SHARED size_t warps_of_teams(const gw_attention &a) {
    return GW_DIVIDE_UP(normed_heads(a), WARP / TEAM);
}

/* A team's head. One beyond the last has no columns, but must still join the warp's shuffles. */
struct team_head {
    size_t index, start, kept; /* the latter two in `qkv` and in the norm's inputs */
    uint32_t width;
    const float *gain;
};

GW_DEVICE team_head head_of_team(const gw_attention &a, const gw_head_norm &n, size_t warp) {
    size_t index = warp * (WARP / TEAM) + threadIdx.x % WARP / TEAM;
    size_t row = index / (a.heads + a.kv_heads), head = index % (a.heads + a.kv_heads);
    return {index, row * gw_qkv_width(&a) + head * a.head_width, index * a.head_width,
            index < normed_heads(a) ? a.head_width : 0, head < a.heads ? n.gains[0] : n.gains[1]};
}

GW_DEVICE float inverse_rms(const gw_attention &a, const gw_head_norm &n, float own_squares) {
    return 1 / sqrtf(team_sum(own_squares) / static_cast<float>(a.head_width) + n.epsilon);
}

template <typename T, int N> __global__ void norm_heads(gw_attention a, gw_head_norm n) {
    uint32_t first = threadIdx.x % TEAM * N;
    BY_WARP(warp, warps_of_teams(a)) {
        team_head h = head_of_team(a, n, warp);
        float squares = 0;
        for (uint32_t column = first; column < h.width; column += TEAM * N) {
            auto x = load<T, N>(a.qkv, h.start + column);
            EACH(i, N) squares += x.at[i] * x.at[i];
        }
        float inverse = inverse_rms(a, n, squares);
        for (uint32_t column = first; column < h.width; column += TEAM * N) {
            auto x = load<T, N>(a.qkv, h.start + column), gain = load<float, N>(h.gain, column);
            store<T>(n.inputs, h.kept + column, x);
            EACH(i, N) x.at[i] *= inverse * gain.at[i];
            store<T>(a.qkv, h.start + column, x);
        }
    }
}

/* A head's two facts are the inverse of its RMS, and the mean of d_unit * unit. */
template <typename T, int N>
__global__ void study_heads(gw_attention d, gw_head_norm n, float *facts) {
    uint32_t first = threadIdx.x % TEAM * N;
    BY_WARP(warp, warps_of_teams(d)) {
        team_head h = head_of_team(d, n, warp);
        float squares = 0, dot = 0;
        for (uint32_t column = first; column < h.width; column += TEAM * N) {
            auto x = load<T, N>(n.inputs, h.kept + column), gain = load<float, N>(h.gain, column);
            auto d_out = load<T, N>(d.qkv, h.start + column);
            EACH(i, N) {
                squares += x.at[i] * x.at[i];
                dot += d_out.at[i] * gain.at[i] * x.at[i];
            }
        }
        float inverse = inverse_rms(d, n, squares);
        float mean_dot = team_sum(dot) * inverse / static_cast<float>(d.head_width);
        if (first == 0 && h.width > 0)
            store<float>(facts, 2 * h.index, pack<float, 2>{{inverse, mean_dot}});
    }
}

/* A thread goes down one pack of columns within a band. */
template <typename T, int N>
__global__ void norm_heads_backward(gw_attention d, gw_head_norm n, const float *facts,
                                    float *band_sums) {
    uint32_t heads = d.heads + d.kv_heads, width = heads * d.head_width, packs = width / N;
    BY_THREAD(item, gw_band_count(row_count(d)) * packs) {
        size_t first = item / packs * GW_BAND_ROWS;
        uint32_t column = static_cast<uint32_t>(item % packs) * N, head = column / d.head_width;
        auto gain = load<float, N>(head < d.heads ? n.gains[0] : n.gains[1], column % d.head_width);
        pack<float, N> sum = {};
        for (size_t row = first; row < GW_MIN(first + GW_BAND_ROWS, row_count(d)); row++) {
            size_t at = row * gw_qkv_width(&d) + column;
            auto known = load<float, 2>(facts, 2 * (row * heads + head));
            auto x = load<T, N>(n.inputs, row * width + column), d_out = load<T, N>(d.qkv, at);
            float inverse = known.at[0], mean_dot = known.at[1];
            EACH(i, N) {
                float unit = x.at[i] * inverse;
                sum.at[i] += d_out.at[i] * unit;
                x.at[i] = (d_out.at[i] * gain.at[i] - unit * mean_dot) * inverse;
            }
            store<T>(d.qkv, at, x);
        }
        store<float>(band_sums, item * N, sum);
    }
}

} // namespace

cudaError_t gw_kernel_rotate(gw_queue queue, gw_attention a, gw_rotation r, float *band_sums) {
    uint32_t pairs = a.head_width / 2, row_packs = touched_heads(a, r) * pairs / pack_size(pairs);
    if (band_sums)
        return launch(queue, for_threads(gw_band_count(row_count(a)) * row_packs),
                      INSTANCE(rotate_and_sum, queue, pairs), a, r, band_sums);
    return launch(queue, for_threads(row_count(a) * row_packs), INSTANCE(rotate, queue, pairs), a,
                  r);
}

cudaError_t gw_kernel_norm_heads(gw_queue queue, gw_attention a, gw_head_norm n) {
    return launch(queue, for_warps(warps_of_teams(a)), INSTANCE(norm_heads, queue, a.head_width), a,
                  n);
}

cudaError_t gw_kernel_norm_heads_backward(gw_queue queue, gw_attention d, gw_head_norm n,
                                          float *facts, float *band_sums) {
    uint32_t packs = (d.heads + d.kv_heads) * d.head_width / pack_size(d.head_width);
    CUDA_TRY(launch(queue, for_warps(warps_of_teams(d)), INSTANCE(study_heads, queue, d.head_width),
                    d, n, facts));
    return launch(queue, for_threads(gw_band_count(row_count(d)) * packs),
                  INSTANCE(norm_heads_backward, queue, d.head_width), d, n, facts, band_sums);
}
