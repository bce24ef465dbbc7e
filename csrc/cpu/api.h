// What the CPU kernels take. The ops have checked shapes and dtypes, and the bindings strides: nothing here does.
#pragma once

#include <cstdint>

namespace pk {

using Index = int64_t;

#if __has_include(<avxvnniintrin.h>)
constexpr bool HAS_AVX_VNNI = true;  // whether the compiler knows those instructions
#else
constexpr bool HAS_AVX_VNNI = false;
#endif

enum class DType { float32, bfloat16, float16, boolean };
enum class Multiplier { float32, bfloat16, int16 };
enum class Activation { none, relu, gelu, silu, gelu_tanh };

// Up to four axes, the last one dense. Strides count elements, and are 0 on an axis that broadcasts.
struct Tensor {
  char* data;  // null where the tensor is absent or empty
  DType dtype;
  Index batch, head, row;
};

struct Dropout {
  int64_t seed;
  uint32_t half_threshold;
  float rescale;
  bool on;
};

struct Attention {
  Tensor q, k, v, prefix_k, prefix_v, mask, bias;
  const int32_t *cu_q, *cu_k;  // null unless sequences are packed
  const int32_t* shared;       // [sequences] or null: how many keys of the sequence before come ahead of its own
  Index sequences, H, Hkv, Sq, Sk, L, D;
  Index behind, ahead;  // how many keys a query sees on either side of its own position
  float scale, softcap;
  Dropout dropout;
  // A task is one KV head of every `chunks`-th sequence, and every `splits`-th block of its queries.
  Index chunks, splits;
  Tensor out;
  float *lse, *gate;  // [B, H, Sq]; lse is in base 2, and +inf where a query sees nothing
  bool in_pairs;      // whether AVX-512's bfloat16 instructions may be used, here as below
};

struct AttentionGrads {
  Tensor d_out;
  const float* d_gate;
  Tensor d_q, d_k, d_v;
  Tensor d_prefix_k, d_prefix_v;  // where each sequence has its own prefix, it is a chunk of its own
  Tensor d_bias;                  // float32 zeros [chunks, H, Sq or 1, Sk]
  bool partial;                   // out and lse cover more keys than the call has
};

struct LowRank {
  Tensor x, down, up, hidden, preact;
  Index rows, in, out, rank, hidden_width;
  float scale;
  Activation activation;
  Dropout dropout;
  bool in_pairs;
};

struct LowRankOutput {
  Tensor down_bias, up_bias, residual, out;
};

struct LowRankGrads {
  Tensor d_out;
  bool adds_x;
  Tensor d_x, d_down, d_up, d_down_bias, d_up_bias;
};

constexpr Index MAX_PROJECTIONS = 3;

// One of the linear layers that share x. A kernel leaves out the product with the layer's own weight.
struct Projection {
  Tensor down, up, hidden;
  Index out, rank, hidden_width;  // all 0 where the projection is absent
  float scale;
  Dropout dropout;
  Tensor y, bias, base;              // forward
  Tensor d_y, d_bias, d_down, d_up;  // backward; no d_y where the result went unused
};

struct Lora {
  Tensor x, d_x;
  Tensor addend;  // joins d_x, and may be d_x itself
  Index rows, in;
  Projection projections[MAX_PROJECTIONS];
  bool in_pairs;
};

struct HyperGrid {
  Tensor x, weight;
  const float* gate;       // [sequences, rows, cols]
  const int32_t* offsets;  // [sequences + 1]; null where the sequences are equally long
  Index tokens, in, out, sequences, rows, cols;
};

struct HyperGridGrads {
  Tensor d_y, d_x, d_weight;
  float* d_gate;
};

struct Activate {
  Tensor x, up;
  Index rows, cols;
  Activation activation;
  Dropout dropout;
};

struct ActivateGrads {
  Tensor d_out, d_x, d_up;
};

struct Norm {
  Tensor sum, weight;  // forward writes the sum, unless x itself is that
  Index rows, cols;
  float eps, shift;  // the scale is shift + weight
  bool rms;
  Dropout dropout;
};

struct NormOutput {
  Tensor x, residual, bias, out;
};

struct NormGrads {
  Tensor d_out, d_sum, d_x;
  Tensor addend;  // the gradient that reaches the sum by the residual stream
  Tensor parts;   // float32 [slots, 2, cols]: the weight's gradient and the bias's, over each slot's rows
  Index slots;
};

// Each [rows, heads * size].
struct QueryKey {
  Tensor q, k;
};

struct Rope {
  QueryKey input, weights;  // the weights are [size], and absent without a norm
  Tensor cos, sin;          // [positions, size]; row r takes r % positions
  Index rows, q_width, k_width, positions, size;
  float eps, shift;
};

struct CrossEntropy {
  const int64_t* labels;  // a negative one is ignored
  Index rows, classes;
  float smoothing, softcap;
};

// `Chunk` and `Running` in ops/linear_cross_entropy/call.py.
struct Chunk {
  Tensor logits;
  Index count, first;
};

struct Running {
  float* stats;
  Tensor mean, part;
  Index width;
};

struct LossOutput {
  Tensor weight, spread;  // read for x's gradient
  float *losses, *lse;
};

// A weight of bitsandbytes, in NF4 or FP4. Element n is values[code n] times the scale of block n >> shift.
// Under double quantisation, that of block b is scale_values[scale_codes[b]] * scales[b >> scale_shift] + offset.
struct FourBit {
  const uint8_t *codes, *scale_codes;  // null for a dense weight, and without double quantisation
  const float *values, *scales, *scale_values, *offset;
  Index shift, scale_shift;
};

constexpr Index DEEPEST_PANEL = 3072;  // floats or pairs in a column of a panel that stays in the second-level cache
constexpr Index DECODING = 16;         // up to these rows, turning the weight costs more than a product in floats

// c [M, N] = a [M, K] times the weight, which is [K, N], or [N, K] if turned; plus the bias, if any.
struct LayerProduct {
  Tensor a, weight, bias, c;
  Index M, K, N;
  bool turned, adds;  // to what c holds
  FourBit four_bit;   // with it, `weight` has only a dtype and a row's length
  Multiplier multiplier;
  bool vnni;
};

// One adapter's rows in a bank. A threshold of 0 drops nothing.
struct Segment {
  int32_t start, rank, activation;
  uint32_t input_threshold, hidden_threshold;
};

struct Gathered {
  const int32_t* ids;  // [sequences]; one that is no adapter's adds nothing
  const Segment* table;
  Index sequences, length, adapters, hidden_width;
  Dropout dropout;  // for its seed
};

// `Pass` in ops/gathered_low_rank/call.py.
struct GatheredPass {
  Tensor from, first, second, to, up_bias, residual;
  float *preact, *hidden;
  const float* down_bias;
  Index width, out_width;
  bool backward;
};

// grad [R, width] = thin^T wide, over each adapter's own tokens.
struct GatheredGrad {
  float* thin;
  Tensor wide, grad;
  Index width;
  bool drops;  // wide is the input
};

// The same sources are compiled once for each instruction set.
struct Kernels {
  void (*attention_forward)(const Attention&, int threads);
  void (*attention_backward)(const Attention&, const AttentionGrads&, int threads);
  void (*low_rank_forward)(const LowRank&, const LowRankOutput&, int threads);
  void (*low_rank_backward)(const LowRank&, const LowRankGrads&, int threads);
  void (*lora_forward)(const Lora&, int threads);
  void (*lora_backward)(const Lora&, int threads);
  void (*hypergrid_forward)(const HyperGrid&, const Tensor& bias, const Tensor& y, int threads);
  void (*hypergrid_backward)(const HyperGrid&, const HyperGridGrads&, int threads);
  void (*activate_forward)(const Activate&, const Tensor& out, int threads);
  void (*activate_backward)(const Activate&, const ActivateGrads&, int threads);
  void (*add_norm_forward)(const Norm&, const NormOutput&, int threads);
  void (*add_norm_backward)(const Norm&, const NormGrads&, int threads);
  void (*rope_forward)(const Rope&, const QueryKey& out, int threads);
  void (*rope_backward)(const Rope&, const QueryKey& d_out, const QueryKey& grads, int threads);
  void (*cross_entropy_forward)(const CrossEntropy&, const Chunk&, const Running&, const Tensor& slopes, int threads);
  void (*cross_entropy_finish)(const CrossEntropy&, const Running&, const LossOutput&, int threads);
  void (*cross_entropy_backward)(const CrossEntropy&, const Chunk&, const float* lse, const float* d_losses,
                                 int threads);
  void (*product)(const LayerProduct&, int threads);
  void (*unpack_weight)(const LayerProduct&, Index first, int threads);  // c gets M rows of the weight, from `first`
  void (*gathered_through)(const Gathered&, const GatheredPass&, int threads);
  void (*gathered_weight_grad)(const Gathered&, const GatheredGrad&, int threads);
};

// Runs `work(context)` on `threads` threads, and rethrows here what one of them throws.
void run_threads(int threads, void (*work)(void*), void* context);

// Readies memory that a kernel is about to fill. Only a hint: the contents do not change.
struct Block {
  uintptr_t begin, end;
};
void expect_writes(const Block* blocks, Index count, int threads);

// Scratch memory on a cache line's edge, for `free`; null for none.
float* allocate(Index floats);

}  // namespace pk
