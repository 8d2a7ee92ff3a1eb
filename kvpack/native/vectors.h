// Vectors of LANES numbers. x86 gets its own instructions where compilers miss them, and other CPUs get plain C.

#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifdef __AVX512BW__
#define LANES 16
#define X86(name) _mm512_##name
typedef __m512i Register;
typedef __m256i HalfRegister;
#elif defined(__AVX2__)
#define LANES 8
#define X86(name) _mm256_##name
typedef __m256i Register;
typedef __m128i HalfRegister;
#else
#define LANES 4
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

#define VECTOR(type, count) __attribute__((vector_size(sizeof(type) * (count)), aligned(sizeof(type)), may_alias))
typedef float floats VECTOR(float, LANES);
typedef float eight_floats VECTOR(float, 8);
typedef int32_t ints VECTOR(int32_t, LANES);
typedef int16_t lane_shorts VECTOR(int16_t, LANES);
typedef uint8_t lane_bytes VECTOR(uint8_t, LANES);
typedef int16_t short_pairs VECTOR(int16_t, 2 * LANES);
typedef int8_t byte_pairs VECTOR(int8_t, 2 * LANES);

static const int32_t LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE floats choose(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats magnitude(floats x) { return (floats)((ints)x & 0x7fffffff); }

// Swaps the lanes that are so far apart. Compilers make one shuffle of it.
INLINE floats swapped(floats x, const int by) {
    floats result = x;
    UNROLLED for (int i = 0; i < LANES; i++) result[i] = x[i ^ by];
    return result;
}

INLINE float sum_of(floats x) {
    UNROLLED for (int by = LANES / 2; by; by /= 2) x += swapped(x, by);
    return x[0];
}

INLINE float largest_of(floats x) {
    UNROLLED for (int by = LANES / 2; by; by /= 2) x = larger(x, swapped(x, by));
    return x[0];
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

INLINE lane_shorts narrowed(ints x) { return __builtin_convertvector(x, lane_shorts); }
INLINE lane_bytes lowest_bytes(ints x) { return __builtin_convertvector(narrowed(x), lane_bytes); }

#ifdef X86
INLINE floats from_bytes(const void *at) {
    return X86(cvtepi32_ps)(X86(cvtepu8_epi32)(LANES == 16 ? _mm_loadu_si128(at) : _mm_loadl_epi64(at)));
}
INLINE floats from_halves(const void *at) { return X86(cvtph_ps)((HalfRegister)*(const lane_shorts *)at); }
INLINE short_pairs widened(const void *at) { return (short_pairs)X86(cvtepi8_epi16)((HalfRegister)*(const byte_pairs *)at); }
#else
INLINE floats from_bytes(const void *at) {
    return __builtin_convertvector(__builtin_convertvector(*(const lane_bytes *)at, ints), floats);
}
INLINE floats from_halves(const void *at) {
    const ints bits = __builtin_convertvector(*(const lane_shorts *)at, ints);
    return (floats)((bits * 8192) & (int32_t)0x8fffe000) * 0x1p112f;
}
INLINE short_pairs widened(const void *at) { return __builtin_convertvector(*(const byte_pairs *)at, short_pairs); }
#endif
