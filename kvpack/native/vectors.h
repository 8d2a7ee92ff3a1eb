// Vectors of eight numbers. AVX2 gets its own instructions where compilers miss them, and other CPUs get plain C.

#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define AT(address) (*(floats *)(address))

// The most tokens or queries that share one reading of weights or slots. Their sums just fit in AVX2's registers.
// CALL_FOR makes their number a constant, so that the compiler can keep them there.
#define GROUP 6
#define CALL_FOR(count, function, ...)           \
    switch (count) {                             \
        case 1: function(1, __VA_ARGS__); break; \
        case 2: function(2, __VA_ARGS__); break; \
        case 3: function(3, __VA_ARGS__); break; \
        case 4: function(4, __VA_ARGS__); break; \
        case 5: function(5, __VA_ARGS__); break; \
        default: function(6, __VA_ARGS__);       \
    }

typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(32), aligned(4), may_alias));
typedef int16_t shorts __attribute__((vector_size(32), aligned(2), may_alias));
typedef int16_t eight_shorts __attribute__((vector_size(16), aligned(2), may_alias));
typedef int8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint8_t eight_bytes __attribute__((vector_size(8), aligned(1), may_alias));

INLINE floats choose(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }
INLINE float sum_of(floats x) { return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7])); }

INLINE float largest_of(floats x) {
    x = larger(x, (floats){x[4], x[5], x[6], x[7], x[0], x[1], x[2], x[3]});
    x = larger(x, (floats){x[2], x[3], x[0], x[1], x[6], x[7], x[4], x[5]});
    return x[0] > x[1] ? x[0] : x[1];
}

// Adding 1.5 × 2²³ pushes the fraction out of a float, and leaves the nearest whole number in its lowest bits.
INLINE ints nearest(floats x) { return (ints)(x + 12582912.0f) - 0x4b400000; }

// For x <= 0. It is exactly 0 far below that, where denormal numbers would be slow.
INLINE floats exponential(floats x) {
    const ints power = nearest(x * 1.44269504f);
    const floats n = __builtin_convertvector(power, floats), r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats series = 1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f))))));
    return choose(x < -60.0f, (floats){0}, series * (floats)(((power + 127) & 255) << 23));
}

#ifdef __AVX2__
INLINE floats from_bytes(const void *at) { return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(at))); }
INLINE floats from_halves(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE shorts widened(const void *at) { return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(at)); }
INLINE eight_shorts narrowed(ints x) {
    return (eight_shorts)_mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE eight_bytes lowest_bytes(ints x) {
    const __m128i low = (__m128i)narrowed(x & 255);
    return (eight_bytes)_mm_cvtsi128_si64(_mm_packus_epi16(low, low));
}
#else
INLINE floats from_bytes(const void *at) {
    return __builtin_convertvector(__builtin_convertvector(*(const eight_bytes *)at, ints), floats);
}
INLINE floats from_halves(const void *at) {
    const ints bits = __builtin_convertvector(*(const eight_shorts *)at, ints);
    return (floats)((bits * 8192) & (int32_t)0x8fffe000) * 0x1p112f;
}
INLINE shorts widened(const void *at) { return __builtin_convertvector(*(const sixteen_bytes *)at, shorts); }
INLINE eight_bytes lowest_bytes(ints x) { return __builtin_convertvector(x, eight_bytes); }
#endif
