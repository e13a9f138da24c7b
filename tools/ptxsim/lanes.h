/* Part of core.c: passes over the 32 lanes of a warp. Compilers vectorise these badly, hence the AVX2. */

#ifdef __AVX2__
#define VECTOR(values, k) _mm256_loadu_si256((const __m256i *)(values) + (k))

/* Lanes 8k to 8k + 7 of a mask, each as the top bit of 32. */
INLINE __m256i spread(u32 lanes, int k) {
    return _mm256_sllv_epi32(_mm256_set1_epi32(lanes >> 8 * k), _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24));
}
#endif

INLINE void write_row(Warp *w, i64 row, const u64 *restrict values, u64 lanes) {
    u64 *restrict to = w->rows[row];
    if (lanes == UINT32_MAX) {
        LANES(l) to[l] = values[l];
        return;
    }
#ifdef __AVX2__
    __m256i bits = _mm256_sllv_epi64(_mm256_set1_epi64x(lanes << 32), _mm256_setr_epi64x(3, 2, 1, 0));
    __m256d *vectors = (__m256d *)to;
    for (int k = 0; k < 8; k++) {
        __m256d chosen = (__m256d)_mm256_slli_epi64(bits, 28 - 4 * k);
        vectors[k] = _mm256_blendv_pd(vectors[k], (__m256d)VECTOR(values, k), chosen);
    }
#else
    LANES_IN(l, lanes) to[l] = values[l];
#endif
}

/* The lanes in which a predicate holds. */
INLINE u32 true_lanes(const u64 *row) {
    u32 lanes = 0;
#ifdef __AVX2__
    for (int k = 0; k < 8; k++) lanes |= (u32)_mm256_movemask_pd((__m256d)_mm256_slli_epi64(VECTOR(row, k), 63)) << 4 * k;
#else
    LANES(l) lanes |= (u32)(row[l] & 1) << l;
#endif
    return lanes;
}

INLINE u32 lanes_equal(const u32 *values, u32 value) {
    u32 lanes = 0;
#ifdef __AVX2__
    for (int k = 0; k < 4; k++)
        lanes |= (u32)_mm256_movemask_ps((__m256)_mm256_cmpeq_epi32(VECTOR(values, k), _mm256_set1_epi32(value))) << 8 * k;
#else
    LANES(l) lanes |= (u32)(values[l] == value) << l;
#endif
    return lanes;
}

/* Leaves `lanes` waiting at `pc`. */
INLINE void park(Warp *w, u32 lanes, u32 pc) {
#ifdef __AVX2__
    for (int k = 0; k < 4; k++) {
        __m256 parked = _mm256_blendv_ps((__m256)VECTOR(w->pc, k), (__m256)_mm256_set1_epi32(pc), (__m256)spread(lanes, k));
        _mm256_storeu_ps((float *)w->pc + 8 * k, parked);
    }
#else
    LANES_IN(l, lanes) w->pc[l] = pc;
#endif
}

static u32 lanes_at(const Warp *w, u32 pc) { return lanes_equal(w->pc, pc); }

static u32 lowest_pc(const Warp *w, u32 lanes) {
    u32 lowest = UINT32_MAX;
    if (!lanes) return lowest;
    for (u32 l = 0; l < 32; l++) {
        u32 pc = w->pc[l] | ((lanes >> l & 1) - 1);
        lowest = LEAST(lowest, pc);
    }
    return lowest;
}
