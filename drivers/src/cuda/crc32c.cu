/* The CRC-32C of each block of some GPU memory. After a change, run scripts/make-ptx.
 *
 * Each thread takes the CRC of one stripe. A CRC is linear, so a stripe's share of its block's CRC is its own times
 * x^(8 * the bytes that follow it), and the shares can be XORed together in any order. No thread waits for another.
 *
 * It is C as well as CUDA, since the tests compile it into their fake driver. Polynomials are reflected: the top bit
 * stands for x^0.
 */

#define POLYNOMIAL 0x82f63b78u
#define X_TO_THE_8 0x00800000u
#define TIMES_X(p) (((p) >> 1) ^ (((p) & 1u) * POLYNOMIAL))
#define TIMES_X4(p) TIMES_X(TIMES_X(TIMES_X(TIMES_X(p))))

/* It has only 16 entries so that it lies in one cache line, which a warp reads in one go. */
static __device__ const unsigned NIBBLES[16] = {
    TIMES_X4(0u), TIMES_X4(1u), TIMES_X4(2u),  TIMES_X4(3u),  TIMES_X4(4u),  TIMES_X4(5u),  TIMES_X4(6u),  TIMES_X4(7u),
    TIMES_X4(8u), TIMES_X4(9u), TIMES_X4(10u), TIMES_X4(11u), TIMES_X4(12u), TIMES_X4(13u), TIMES_X4(14u), TIMES_X4(15u),
};

/* Continues `crc` over the low `count` bytes of `value`. */
static __device__ unsigned add_bytes(unsigned crc, unsigned value, int count) {
    crc ^= value;
    for (int nibble = 0; nibble < 2 * count; nibble++) crc = (crc >> 4) ^ NIBBLES[crc & 15u];
    return crc;
}

static __device__ unsigned multiply(unsigned a, unsigned b) {
    unsigned product = 0;
    for (; a; a <<= 1) {
        product ^= (a >> 31) * b;
        b = TIMES_X(b);
    }
    return product;
}

/* Continues `crc` over `count` bytes of zeros. */
static __device__ unsigned add_zeros(unsigned crc, unsigned count) {
    for (unsigned power = X_TO_THE_8; count; count >>= 1) {
        if (count & 1u) crc = multiply(power, crc);
        power = multiply(power, power);
    }
    return crc;
}

/* `crcs` must be zeros, one for each block. `bytes` and `stripe` must be multiples of 4, and `block` one of `stripe`. */
#ifdef __cplusplus
extern "C"
#endif
__global__ void crc32c(const unsigned char *bytes, unsigned len, unsigned block, unsigned stripe, unsigned *crcs) {
    unsigned start = (blockIdx.x * blockDim.x + threadIdx.x) * stripe;
    if (start >= len) return;
    unsigned end = len - start < stripe ? len : start + stripe;
    unsigned block_start = start / block * block;
    unsigned block_end = len - block_start < block ? len : block_start + block;

    /* A CRC-32C starts as all ones, and is inverted at its end. The block's first stripe sees to both. */
    unsigned ones = start == block_start ? 0xffffffffu : 0u;
    unsigned crc = ones, at = start;
    for (; at + 4 <= end; at += 4) crc = add_bytes(crc, *(const unsigned *)(bytes + at), 4);
    for (; at < end; at++) crc = add_bytes(crc, bytes[at], 1);
    atomicXor(&crcs[start / block], add_zeros(crc, block_end - end) ^ ones);
}
