// Products of tokens' states with quantised weights.
//
// A matrix is cut into panels of PANEL rows, and a panel into blocks of 32 columns. A block has the codes of two columns
// side by side for each row, and then each row's scale as a float16. At 4 bits each row's low follows.
//
// The states keep 16 bits, so only the weights lose anything. A token's sums are made in the same order whichever
// tokens are beside it, so its result never depends on them.

#define PANEL (2 * LANES)
#define BLOCK 32
#define CODE_BYTES(bits) (PANEL * BLOCK * (bits) / 8)
#define BLOCK_BYTES(bits) (CODE_BYTES(bits) + 2 * PANEL * ((bits) == 4 ? 2 : 1))
#define PREFETCH_BYTES 8192

// A token's rounded state has its scale, each block's sum, and then its codes. It never takes more than this many floats.
#define ROUNDED_FLOATS(width) ((width) + (width) / BLOCK + 1)

#ifdef X86
typedef int16_t Code;
typedef ints Sums;
INLINE void put_codes(Code *at, floats x) { *(lane_shorts *)at = narrowed(nearest(x)); }
INLINE floats as_floats(Sums sums) { return __builtin_convertvector(sums, floats); }
INLINE Sums add_products(Sums sums, short_pairs weights, const Code *pair) {
    const Register both = (Register)X86(set1_ps)(*(const float *)pair);
#ifdef __AVX512VNNI__
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(both));  // GCC's intrinsic adds copies.
#else
    sums += (ints)X86(madd_epi16)((Register)weights, both);
    __asm__("" : "+v"(sums));  // Otherwise the compiler regroups the sums, and runs out of registers.
#endif
    return sums;
}
#else
typedef float Code;
typedef floats Sums;
INLINE void put_codes(Code *at, floats x) { AT(at) = x; }
INLINE floats as_floats(Sums sums) { return sums; }
INLINE Sums add_products(Sums sums, short_pairs weights, const Code *pair) {
    sums += __builtin_convertvector(((ints)weights << 16) >> 16, floats) * pair[0];
    return sums + __builtin_convertvector((ints)weights >> 16, floats) * pair[1];
}
#endif

static void round_state(const float *x, int64_t width, float *rounded) {
    floats peaks = {0}, zeros = {0};  // The zeros carry a NaN or an infinity into the scale.
    for (int64_t i = 0; i < width; i += LANES) peaks = larger(magnitude(AT(x + i)), peaks), zeros += AT(x + i) * 0;
    const float scale = fmaxf(largest_of(peaks), 1e-30f) / 32767 + sum_of(zeros), inverse = 1 / scale;
    Code *codes = (Code *)(rounded + 1 + width / BLOCK);
    rounded[0] = scale;
    for (int64_t i = 0; i < width; i += BLOCK) {
        floats sum = {0};
        for (int64_t j = i; j < i + BLOCK; j += LANES) put_codes(codes + j, AT(x + j) * inverse), sum += AT(x + j);
        rounded[1 + i / BLOCK] = sum_of(sum) * inverse;
    }
}

// Two columns of half a panel's rows. At 4 bits, each 16-bit number holds the codes of four such pairs.
INLINE short_pairs codes_of(const int bits, const char *block, const int pair, const int half) {
    if (bits == 8) return widened(block + PANEL * (2 * pair + half));
    return (((const short_pairs *)block)[pair / 4 * 2 + half] >> (pair % 4 * 4)) & 15;
}

INLINE void multiply_panel(const int count, const int bits, const char *block, const float *states, int64_t width,
                           float *outputs, int64_t num_rows, const char *ahead, int64_t pace) {
    const int64_t stride = ROUNDED_FLOATS(width), num_blocks = width / BLOCK;
    floats totals[GROUP][2];
    UNROLLED for (int t = 0; t < count; t++) totals[t][0] = totals[t][1] = (floats){0};
    for (int64_t b = 0; b < num_blocks; b++, block += BLOCK_BYTES(bits)) {
        Sums sums[GROUP][2];
        UNROLLED for (int t = 0; t < count; t++) sums[t][0] = sums[t][1] = (Sums){0};
        UNROLLED for (int pair = 0; pair < BLOCK / 2; pair++) {
            for (int at = 64 * pair; at < BLOCK_BYTES(bits); at += 1024) __builtin_prefetch(ahead), ahead += pace;
            const short_pairs first = codes_of(bits, block, pair, 0), second = codes_of(bits, block, pair, 1);
            UNROLLED for (int t = 0; t < count; t++) {
                const Code *codes = (const Code *)(states + t * stride + 1 + num_blocks) + b * BLOCK + 2 * pair;
                sums[t][0] = add_products(sums[t][0], first, codes);
                sums[t][1] = add_products(sums[t][1], second, codes);
            }
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            const char *scales = block + CODE_BYTES(bits) + PANEL * half;
            UNROLLED for (int t = 0; t < count; t++) {
                totals[t][half] += as_floats(sums[t][half]) * from_halves(scales);
                if (bits == 4) totals[t][half] += states[t * stride + 1 + b] * from_halves(scales + 2 * PANEL);
            }
        }
    }
    UNROLLED for (int t = 0; t < 2 * count; t++)
        AT(outputs + t / 2 * num_rows + t % 2 * LANES) = totals[t / 2][t % 2] * states[t / 2 * stride];
}

// Rounded states [tokens, ROUNDED_FLOATS] times some panels of a matrix [num_rows, width] -> outputs [tokens, num_rows].
static void multiply(int bits, const char *matrix, int64_t first_panel, int64_t end_panel, const float *states,
                     int64_t num_tokens, int64_t width, float *outputs, int64_t num_rows) {
    const int64_t num_groups = (num_tokens + GROUP - 1) / GROUP;
    const int64_t size = width / BLOCK * BLOCK_BYTES(bits), pace = (64 + num_groups - 1) / num_groups;
    for (int64_t panel = first_panel; panel < end_panel; panel++) {
        const char *blocks = matrix + panel * size;
        for (int64_t group = 0; group < num_groups; group++) {
            const int64_t first = group * num_tokens / num_groups, count = (group + 1) * num_tokens / num_groups - first;
            const float *own = states + first * ROUNDED_FLOATS(width);
            float *output = outputs + first * num_rows + panel * PANEL;
            // Each group fetches its share of the weights that come next, so that memory is never idle.
            const char *ahead = blocks + PREFETCH_BYTES + (size * (num_groups - 1) + size * group) / num_groups;
            if (bits == 8) CALL_FOR(count, multiply_panel, 8, blocks, own, width, output, num_rows, ahead, pace)
            else CALL_FOR(count, multiply_panel, 4, blocks, own, width, output, num_rows, ahead, pace)
        }
    }
}

// Weights [blocks, 32] -> their codes, and each block's scale and low. 8 bits are symmetric, and have no low.
void round_weights(int64_t bits, const float *weights, int64_t num_blocks, uint8_t *codes, float *scales, float *lows) {
    for (int64_t b = 0; b < num_blocks; b++, weights += BLOCK, codes += BLOCK) {
        floats highest = AT(weights), lowest = -AT(weights), zeros = {0};
        for (int i = 0; i < BLOCK; i += LANES) {
            highest = larger(highest, AT(weights + i)), lowest = larger(lowest, -AT(weights + i));
            zeros += AT(weights + i) * 0;
        }
        const float low = lows[b] = bits == 8 ? 0 : -largest_of(lowest);
        const float scale = bits == 8 ? largest_of(larger(highest, lowest)) / 127 : (largest_of(highest) - low) / 15;
        const float inverse = scale > 1e-30f ? 1 / scale : 0;
        scales[b] = scale + sum_of(zeros);
        for (int i = 0; i < BLOCK; i += LANES)
            *(lane_bytes *)(codes + i) = lowest_bytes(nearest((AT(weights + i) - low) * inverse));
    }
}

// Codes [num_rows, width], with float16 scales and lows [num_rows, width / 32] -> whole panels, which start as zeros.
void lay_out(int64_t bits, const uint8_t *codes, const uint16_t *scales, const uint16_t *lows, int64_t num_rows,
             int64_t width, char *panels) {
    const int64_t num_blocks = width / BLOCK;
    for (int64_t row = 0; row < num_rows; row++) {
        for (int64_t b = 0; b < num_blocks; b++, codes += BLOCK) {
            char *block = panels + (row / PANEL * num_blocks + b) * BLOCK_BYTES(bits);
            uint16_t *numbers = (uint16_t *)block, *ends = (uint16_t *)(block + CODE_BYTES(bits)) + row % PANEL;
            ends[0] = scales[row * num_blocks + b];
            if (bits == 8) {
                UNROLLED for (int pair = 0; pair < 16; pair++) memcpy(numbers + PANEL * pair + row % PANEL, codes + 2 * pair, 2);
                continue;
            }
            ends[PANEL] = lows[row * num_blocks + b];
            UNROLLED for (int i = 0; i < 8; i++) {
                const uint8_t *own = codes + i / 2 * 8 + i % 2;
                numbers[2 * PANEL * (i / 2) + 2 * (row % PANEL) + i % 2] = own[0] | own[2] << 4 | own[4] << 8 | own[6] << 12;
            }
        }
    }
}
