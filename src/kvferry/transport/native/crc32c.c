/* Three kernels: carry-less multiplication (AVX-512), the CRC instruction (SSE4.2, ARMv8), and a
 * table. All constants are computed at start-up from the polynomial. */
#include "crc32c.h"

#include <string.h>

#define POLYNOMIAL 0x82F63B78u /* bit-reversed, like every value here: bit 31 is x^0 */
#define LANE_BYTES 1344 /* three lanes fill most of a 4 KiB page */
#define LINE_BYTES 64
#define AHEAD_BYTES 8192
#define INLINE static inline __attribute__((always_inline))

typedef enum { SUM, COPY, STREAM } Mode;

const Crc32c *crc32c;

static uint32_t byte_table[256];
static uint32_t lane_table[4][256]; /* advances a state over LANE_BYTES zero bytes */

static uint32_t times_x_to(uint32_t value, size_t power) {
    while (power--) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

/* The three entry points of a kernel, each with its mode folded in at compile time. */
#define ENTRY_POINTS(kernel, attributes)                                                       \
    attributes static uint32_t kernel##_sum(uint32_t state, Input input) {                     \
        return kernel(state, input, (uint8_t *)input.bytes, SUM);                              \
    }                                                                                          \
    attributes static uint32_t kernel##_copy(uint32_t state, Input input, uint8_t *target) {   \
        return kernel(state, input, target, COPY);                                             \
    }                                                                                          \
    attributes static uint32_t kernel##_stream(uint32_t state, Input input, uint8_t *target) { \
        if ((uintptr_t)target % LINE_BYTES) return kernel##_copy(state, input, target);        \
        return kernel(state, input, target, STREAM);                                           \
    }

/* Into the second-level cache, which can have more misses under way than the first. */
INLINE void prefetch_ahead(Input input, size_t at) {
    at += input.size < AHEAD_BYTES ? input.size : AHEAD_BYTES;
    __builtin_prefetch(at < input.size ? input.bytes + at : input.next + (at - input.size), 0, 2);
}

INLINE uint32_t table(uint32_t state, Input input, uint8_t *target, Mode mode) {
    if (mode != SUM) memcpy(target, input.bytes, input.size);
    for (size_t i = 0; i < input.size; i++)
        state = (state >> 8) ^ byte_table[(state ^ input.bytes[i]) & 255];
    return state;
}
ENTRY_POINTS(table, )

static bool always(void) { return true; }

#if defined(__x86_64__)
#include <immintrin.h>
#define LANES_NAME "sse4.2"
#define LANES_TARGET __attribute__((target("sse4.2")))
#define crc_word(state, word) ((uint32_t)_mm_crc32_u64(state, word))
#define crc_byte _mm_crc32_u8
static bool lanes_usable(void) { return __builtin_cpu_supports("sse4.2"); }
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#define LANES_NAME "armv8"
#ifdef __clang__
#define LANES_TARGET __attribute__((target("crc")))
#define crc_word __builtin_arm_crc32cd
#define crc_byte __builtin_arm_crc32cb
#else
#define LANES_TARGET __attribute__((target("+crc")))
#define crc_word __builtin_aarch64_crc32cx
#define crc_byte __builtin_aarch64_crc32cb
#endif
static bool lanes_usable(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
#endif

#ifdef LANES_NAME
LANES_TARGET INLINE uint32_t one_lane(uint32_t state, const uint8_t *source, size_t size) {
    uint64_t word;
#pragma GCC unroll 8
    for (; size >= 8; source += 8, size -= 8) {
        memcpy(&word, source, 8);
        state = crc_word(state, word);
    }
    while (size--) state = crc_byte(state, *source++);
    return state;
}

LANES_TARGET INLINE uint32_t one_line(uint32_t state, Input input, uint8_t *target, size_t at,
                                      Mode mode) {
    const uint8_t *line = input.bytes + at;
    prefetch_ahead(input, at);
#ifdef __x86_64__
    if (mode == STREAM) {
        for (int i = 0; i < LINE_BYTES; i += 16)
            _mm_stream_si128((void *)(target + at + i), _mm_loadu_si128((const void *)(line + i)));
        return one_lane(state, line, LINE_BYTES);
    }
#endif
    if (mode != SUM) memcpy(target + at, line, LINE_BYTES);
    return one_lane(state, line, LINE_BYTES);
}

LANES_TARGET INLINE uint32_t finish(uint32_t state, Input input, uint8_t *target, size_t at,
                                    Mode mode) {
    for (; input.size - at >= LINE_BYTES; at += LINE_BYTES)
        state = one_line(state, input, target, at, mode);
    if (mode != SUM && at < input.size) memcpy(target + at, input.bytes + at, input.size - at);
    return one_lane(state, input.bytes + at, input.size - at);
}

INLINE uint32_t skip_lane(uint32_t state) {
    return lane_table[0][state & 255] ^ lane_table[1][state >> 8 & 255] ^
           lane_table[2][state >> 16 & 255] ^ lane_table[3][state >> 24];
}

/* The instruction takes three cycles but can start every cycle, so three sums run side by side. */
LANES_TARGET INLINE uint32_t lanes(uint32_t state, Input input, uint8_t *target, Mode mode) {
    size_t at = 0;
    for (; input.size - at >= 3 * LANE_BYTES; at += 3 * LANE_BYTES) {
        uint32_t second = 0, third = 0;
        for (size_t i = at; i < at + LANE_BYTES; i += LINE_BYTES) {
            state = one_line(state, input, target, i, mode);
            second = one_line(second, input, target, i + LANE_BYTES, mode);
            third = one_line(third, input, target, i + 2 * LANE_BYTES, mode);
        }
        state = skip_lane(skip_lane(state) ^ second) ^ third;
    }
    return finish(state, input, target, at, mode);
}
ENTRY_POINTS(lanes, LANES_TARGET)
#endif

#ifdef __x86_64__
#define FOLD_TARGET __attribute__((target("sse4.2,avx512f,vpclmulqdq")))

/* Multipliers that move the two halves of a 128-bit value one or four lines further on. */
static uint64_t one_line_on[2], four_lines_on[2];

static void set_multipliers(uint64_t pair[2], size_t distance_bytes) {
    /* Multiplying by a 32-bit reversed constant brings a factor of x^33 with it. */
    pair[0] = times_x_to(1u << 31, 8 * distance_bytes + 64 - 33);
    pair[1] = times_x_to(1u << 31, 8 * distance_bytes - 33);
}

static bool fold_usable(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq");
}

FOLD_TARGET INLINE __m512i take_line(Input input, uint8_t *target, size_t at, Mode mode) {
    __m512i line = _mm512_loadu_si512(input.bytes + at);
    prefetch_ahead(input, at);
    if (mode == COPY) _mm512_storeu_si512(target + at, line);
    if (mode == STREAM) _mm512_stream_si512((void *)(target + at), line);
    return line;
}

FOLD_TARGET INLINE __m512i fold_onto(__m512i earlier, const uint64_t pair[2], __m512i later) {
    __m512i by = _mm512_broadcast_i32x4(_mm_set_epi64x((long long)pair[1], (long long)pair[0]));
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(earlier, by, 0x00),
                                     _mm512_clmulepi64_epi128(earlier, by, 0x11), later,
                                     0x96 /* a ^ b ^ c */);
}

/* Folds the input into one line with the same remainder, then sums that line. */
FOLD_TARGET INLINE uint32_t fold(uint32_t state, Input input, uint8_t *target, Mode mode) {
    size_t at = 0;
    if (input.size >= 4 * LINE_BYTES) {
        const uint64_t pair[2] = {four_lines_on[0], four_lines_on[1]};
        __m512i sums[4];
        for (int i = 0; i < 4; i++, at += LINE_BYTES) sums[i] = take_line(input, target, at, mode);
        sums[0] = _mm512_xor_si512(sums[0], _mm512_maskz_set1_epi32(1, (int)state));
        while (input.size - at >= 4 * LINE_BYTES) {
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++, at += LINE_BYTES)
                sums[i] = fold_onto(sums[i], pair, take_line(input, target, at, mode));
        }
        for (int i = 1; i < 4; i++) sums[0] = fold_onto(sums[0], one_line_on, sums[i]);
        uint8_t last[LINE_BYTES];
        _mm512_storeu_si512(last, sums[0]);
        state = one_lane(0, last, LINE_BYTES);
    }
    return finish(state, input, target, at, mode);
}
ENTRY_POINTS(fold, FOLD_TARGET)
#endif

const Crc32c crc32c_kernels[] = {
#ifdef __x86_64__
    {"avx512", fold_usable, fold_sum, fold_copy, fold_stream},
#endif
#ifdef LANES_NAME
    {LANES_NAME, lanes_usable, lanes_sum, lanes_copy, lanes_stream},
#endif
    {"table", always, table_sum, table_copy, table_stream},
    {NULL, NULL, NULL, NULL, NULL},
};

void crc32c_init(void) {
    for (uint32_t byte = 0; byte < 256; byte++) byte_table[byte] = times_x_to(byte, 8);
    for (int bit = 0; bit < 32; bit++) {
        uint32_t moved = times_x_to(1u << bit, 8 * LANE_BYTES), *row = lane_table[bit / 8];
        for (int lower = 0; lower < 1 << bit % 8; lower++)
            row[1 << bit % 8 | lower] = moved ^ row[lower];
    }
#ifdef __x86_64__
    set_multipliers(one_line_on, LINE_BYTES);
    set_multipliers(four_lines_on, 4 * LINE_BYTES);
#endif
    for (crc32c = crc32c_kernels; !crc32c->usable(); crc32c++) continue;
}

void crc32c_flush(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}
