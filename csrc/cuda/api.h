// What the CUDA kernels take. Python has checked every shape, dtype and alignment: nothing here does.
// Each function is one launch on the given stream, makes the host wait for nothing, and returns an error or null.
#pragma once

#include "../cpu/api.h"

namespace pk::cuda {

constexpr int MAX_RANK = 1024, MAX_HEAD_SIZE = 256;  // as in the ops' limits

struct Queue {
  int device;
  void* stream;
};

// One token for each sequence. Matrices are dense.
struct GatheredCall {
  DType dtype;
  const char *x, *down, *up, *up_bias, *residual;
  char* out;
  const float* down_bias;
  const int32_t* ids;
  const Segment* table;
  Index tokens, in, out_width, adapters, hidden_width;
};

// `out` and `lse` come from attention over the real keys, and go on to cover the prefix. lse is in base 2.
struct MergeCall {
  Tensor q, prefix_k, prefix_v, out;
  float* lse;
  Index B, H, Hkv, Sq, L, D;
  float scale;
};

// One token for each sequence. Matrices are dense.
struct GridCall {
  DType dtype;
  const char *x, *weight, *bias;
  char* y;
  const float* gate;
  Index tokens, in, out, rows, cols;
};

const char* gathered_low_rank(const GatheredCall&, Queue);
const char* merge_prefix(const MergeCall&, Queue);
const char* hypergrid_linear(const GridCall&, Queue);

}  // namespace pk::cuda
