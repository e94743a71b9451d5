// Weight types. Each struct holds one chunk of a matrix row in registers: 8 weights of a float type, or 32 weights of a
// quantized type. A thread reads a chunk with 16-byte loads and unpacks it into octets of 8 weights.
//
// Blocks use ggml's encoding. If the block size is not a multiple of 16 bytes, the host splits each block into an aligned
// body and a tail, and stores the tails of a row after all of its bodies.
//
// Host macros:
//   COLUMN_COUNT  weights per matrix row

// Eight consecutive weights. Weight i is quants[i] * scale - offset.
struct Octet {
    float quants[8];
    float scale;
    float offset;

    INLINE float operator[](unsigned i) const { return quants[i] * scale - offset; }
};

struct alignas(16) U32x4 { unsigned words[4]; };

INLINE U32x4 load_u32x4(const u8 *source) { return *reinterpret_cast<const U32x4 *>(source); }
INLINE u16 load_u16(const u8 *source) { return *reinterpret_cast<const u16 *>(source); }

// Returns the octet whose quants are the bytes of get_word(0) and get_word(1), minus `zero_point`. Inserting a byte into
// the low mantissa bits of 2^23 gives the float 2^23 + byte, which is four times as fast as an integer conversion.
template <class GetWord> INLINE Octet make_octet(GetWord get_word, float zero_point, float scale, float offset = 0) {
    Octet octet{{}, scale, offset};
    UNROLL for (unsigned i = 0; i < 8; i++) {
        octet.quants[i] =
            __uint_as_float(__byte_perm(get_word(i / 4), 0x4b000000, 0x7440 + i % 4)) - (8388608.0f + zero_point);
    }
    return octet;
}

// Returns four 4-bit quants, one per byte. The low nibbles of `packed` are octets 0 and 1, and the high nibbles 2 and 3.
INLINE unsigned extract_nibbles(const U32x4 &packed, unsigned octet_index, unsigned word_index) {
    return packed.words[octet_index % 2 * 2 + word_index] >> octet_index / 2 * 4 & 0x0f0f0f0f;
}

// The base of each weight type: a block of BLOCK_SIZE weights occupies BODY_BYTES + TAIL_BYTES. A weight type adds
// load(body, tail, chunk_in_block) and unpack_octet(chunk_in_block, octet_index).
template <unsigned BLOCK_SIZE_, unsigned BODY_BYTES_, unsigned TAIL_BYTES_> struct BlockLayout {
    static constexpr unsigned BLOCK_SIZE = BLOCK_SIZE_;
    static constexpr unsigned BODY_BYTES = BODY_BYTES_;
    static constexpr unsigned TAIL_BYTES = TAIL_BYTES_;
    static constexpr unsigned OCTETS_PER_CHUNK = BLOCK_SIZE == 8 ? 1 : 4;
    static constexpr unsigned CHUNKS_PER_BLOCK = BLOCK_SIZE / (8 * OCTETS_PER_CHUNK);
    static constexpr bool HAS_OFFSET = false;

    // Returns the first column of an octet, relative to its block.
    static INLINE unsigned get_octet_column(unsigned chunk_in_block, unsigned octet_index) { return 8 * octet_index; }
};

struct F32 : BlockLayout<8, 32, 0> {
    U32x4 packed[2];

    INLINE void load(const u8 *body, const u8 *, unsigned) {
        UNROLL for (unsigned i = 0; i < 2; i++) packed[i] = load_u32x4(body + 16 * i);
    }
    INLINE Octet unpack_octet(unsigned, unsigned) const {
        Octet octet{{}, 1, 0};
        UNROLL for (unsigned i = 0; i < 8; i++) octet.quants[i] = __uint_as_float(packed[i / 4].words[i % 4]);
        return octet;
    }
};

template <bool IS_BF16> struct HalfPrecision : BlockLayout<8, 16, 0> {
    U32x4 packed;

    INLINE void load(const u8 *body, const u8 *, unsigned) { packed = load_u32x4(body); }
    INLINE Octet unpack_octet(unsigned, unsigned) const {
        Octet octet{{}, 1, 0};
        UNROLL for (unsigned i = 0; i < 8; i++) {
            unsigned bits = packed.words[i / 2] >> i % 2 * 16;
            octet.quants[i] = IS_BF16 ? __uint_as_float(bits << 16) : from_f16(bits);
        }
        return octet;
    }
};
typedef HalfPrecision<false> F16;
typedef HalfPrecision<true> BF16;

struct Q8_0 : BlockLayout<32, 32, 2> {
    U32x4 packed[2];
    u16 scale;

    INLINE void load(const u8 *body, const u8 *tail, unsigned) {
        UNROLL for (unsigned i = 0; i < 2; i++) packed[i] = load_u32x4(body + 16 * i);
        scale = load_u16(tail);
    }
    INLINE Octet unpack_octet(unsigned, unsigned octet_index) const {
        // Flipping the sign bit converts a signed byte to an unsigned byte with zero point 128.
        auto get_word = [&](unsigned word_index) {
            return packed[octet_index / 2].words[octet_index % 2 * 2 + word_index] ^ 0x80808080;
        };
        return make_octet(get_word, 128, from_f16(scale));
    }
};

struct Q4_0 : BlockLayout<32, 16, 2> {
    U32x4 packed;
    u16 scale;

    INLINE void load(const u8 *body, const u8 *tail, unsigned) {
        packed = load_u32x4(body);
        scale = load_u16(tail);
    }
    INLINE Octet unpack_octet(unsigned, unsigned octet_index) const {
        auto get_word = [&](unsigned word_index) { return extract_nibbles(packed, octet_index, word_index); };
        return make_octet(get_word, 8, from_f16(scale));
    }
};

struct Q5_0 : BlockLayout<32, 16, 6> {
    U32x4 low_bits;
    u16 scale;
    u16 high_bits[2];

    INLINE void load(const u8 *body, const u8 *tail, unsigned) {
        low_bits = load_u32x4(body);
        scale = load_u16(tail);
        high_bits[0] = load_u16(tail + 2);
        high_bits[1] = load_u16(tail + 4);
    }
    INLINE Octet unpack_octet(unsigned, unsigned octet_index) const {
        // The multiplication moves bit i of a 4-bit field to bit 4 of byte i.
        auto extract_high_bits = [&](unsigned word_index) {
            return (high_bits[octet_index / 2] >> (octet_index % 2 * 8 + word_index * 4) & 15u) * 0x02040810 & 0x10101010;
        };
        auto get_word = [&](unsigned word_index) {
            return extract_nibbles(low_bits, octet_index, word_index) | extract_high_bits(word_index);
        };
        return make_octet(get_word, 16, from_f16(scale));
    }
};

// Q4_K and Q5_K: eight sub-blocks of 32 weights, each with a 6-bit scale and a 6-bit offset. Two consecutive sub-blocks
// occupy the low and high nibbles of the same 32 bytes.
template <bool HAS_HIGH_BITS> struct AffineKQuant : BlockLayout<256, HAS_HIGH_BITS ? 176 : 144, 0> {
    static constexpr bool HAS_OFFSET = true;
    // ggml's d and dmin, then the 12 bytes of sub-block scales and offsets.
    U32x4 header;
    U32x4 high_bits;
    U32x4 low_bits;

    static INLINE unsigned get_octet_column(unsigned chunk_in_block, unsigned octet_index) {
        return chunk_in_block / 2 * 64 + octet_index / 2 * 32 + chunk_in_block % 2 * 16 + octet_index % 2 * 8;
    }
    INLINE void load(const u8 *body, const u8 *, unsigned chunk_in_block) {
        header = load_u32x4(body);
        if (HAS_HIGH_BITS) high_bits = load_u32x4(body + 16 + chunk_in_block % 2 * 16);
        low_bits = load_u32x4(body + (HAS_HIGH_BITS ? 48 : 16) + 16 * chunk_in_block);
    }
    INLINE Octet unpack_octet(unsigned chunk_in_block, unsigned octet_index) const {
        const unsigned sub_block = chunk_in_block / 2 * 2 + octet_index / 2;
        // Sub-blocks 0 to 3 use the low 6 bits of each byte of `base_word`. Sub-blocks 4 to 7 use the low nibbles of
        // `nibble_word`, extended by the high 2 bits of each byte of `base_word`.
        auto extract_6_bits = [&](unsigned base_word, unsigned nibble_word) {
            unsigned fields = chunk_in_block < 4 ? base_word & 0x3f3f3f3f
                                                 : (nibble_word & 0x0f0f0f0f) | (base_word >> 2 & 0x30303030);
            return float(fields >> sub_block % 4 * 8 & 0xff);
        };
        auto get_word = [&](unsigned word_index) {
            return extract_nibbles(low_bits, octet_index, word_index) |
                   (HAS_HIGH_BITS ? (high_bits.words[octet_index % 2 * 2 + word_index] >> sub_block & 0x01010101) << 4 : 0);
        };
        return make_octet(get_word, 0, from_f16(header.words[0]) * extract_6_bits(header.words[1], header.words[3]),
                          from_f16(header.words[0] >> 16) * extract_6_bits(header.words[2], header.words[3] >> 4));
    }
};
typedef AffineKQuant<false> Q4_K;
typedef AffineKQuant<true> Q5_K;

// Two groups of 128 weights, with a signed 8-bit scale for each sub-block of 16 weights.
struct Q6_K : BlockLayout<256, 208, 2> {
    U32x4 low_bits;
    U32x4 high_bits;
    u16 scale;
    u16 sub_block_scale_pairs[2];

    static INLINE unsigned get_octet_column(unsigned chunk_in_block, unsigned octet_index) {
        return chunk_in_block / 4 * 128 + octet_index / 2 * 64 + chunk_in_block % 4 * 16 + octet_index % 2 * 8;
    }
    INLINE void load(const u8 *body, const u8 *tail, unsigned chunk_in_block) {
        low_bits = load_u32x4(body + 16 * chunk_in_block);
        high_bits = load_u32x4(body + 128 + chunk_in_block / 4 * 32 + chunk_in_block % 2 * 16);
        UNROLL for (unsigned i = 0; i < 2; i++) {
            sub_block_scale_pairs[i] = load_u16(body + 192 + get_octet_column(chunk_in_block, 2 * i) / 32 * 2);
        }
        scale = load_u16(tail);
    }
    INLINE Octet unpack_octet(unsigned chunk_in_block, unsigned octet_index) const {
        auto get_word = [&](unsigned word_index) {
            return extract_nibbles(low_bits, octet_index, word_index) |
                   (high_bits.words[octet_index % 2 * 2 + word_index] >> ((chunk_in_block & 2) + octet_index / 2 * 4) &
                    0x03030303) << 4;
        };
        return make_octet(get_word, 32,
                          from_f16(scale) * (signed char)(sub_block_scale_pairs[octet_index / 2] >> chunk_in_block % 2 * 8));
    }
};

// A row of COLUMN_COUNT weights, zero-padded to a multiple of the block size.
template <class WeightType> struct RowLayout {
    static constexpr unsigned BLOCK_COUNT = div_ceil(COLUMN_COUNT, WeightType::BLOCK_SIZE);
    static constexpr unsigned CHUNK_COUNT = BLOCK_COUNT * WeightType::CHUNKS_PER_BLOCK;
    static constexpr unsigned STRIDE_BYTES =
        div_ceil(BLOCK_COUNT * (WeightType::BODY_BYTES + WeightType::TAIL_BYTES), 16) * 16;

    static INLINE void load_chunk(WeightType &chunk, const u8 *matrix, usize row, unsigned chunk_index) {
        const u8 *row_start = matrix + row * STRIDE_BYTES;
        const unsigned block_index = chunk_index / WeightType::CHUNKS_PER_BLOCK;
        chunk.load(row_start + block_index * WeightType::BODY_BYTES,
                   row_start + BLOCK_COUNT * WeightType::BODY_BYTES + block_index * WeightType::TAIL_BYTES,
                   chunk_index % WeightType::CHUNKS_PER_BLOCK);
    }
    // Returns the first column of an octet, relative to the row.
    static INLINE unsigned get_octet_column(unsigned chunk_index, unsigned octet_index) {
        return chunk_index / WeightType::CHUNKS_PER_BLOCK * WeightType::BLOCK_SIZE +
               WeightType::get_octet_column(chunk_index % WeightType::CHUNKS_PER_BLOCK, octet_index);
    }
};
